"""Has a runner's target take token trees, if it can."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch

from vllm.config import CUDAGraphMode, get_layers_from_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.drafters.layers import cache_scales, has_plain_cache
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.burst.shares import Geometry, Shares, share_out
from vllm.v1.attention.backends.burst.tree import Paged, Work, tree_attention
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.spec_decode.burst.speculator import BlockSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.tree import TokenTrees

# Beside trees, a prefill this short takes our kernel too, which saves a launch a layer.
SHORT_PREFILL = 1024

logger = init_logger(__name__)


def _is_plain(layer: Any, device: torch.device) -> bool:
    if type(layer) is not Attention or layer.attn_type != AttentionType.DECODER:
        return False
    extras = (getattr(layer.impl, name, None) for name in ("sinks", "alibi_slopes"))
    return (
        has_plain_cache(layer, device)
        and all(extra is None for extra in extras)
        and not getattr(layer.impl, "logits_soft_cap", None)
        and layer.head_size == layer.head_size_v <= 256
        and layer.kv_sharing_target_layer_name is None
    )


def reason_for_chains(runner: Any, layers: Mapping[str, Any]) -> str | None:
    config = runner.vllm_config
    compilation, parallel = config.compilation_config, config.parallel_config
    state, spec = runner.model_state, config.speculative_config
    present = {
        "a draft inside the target": not isinstance(runner.speculator, BlockSpeculator),
        "layers other than plain attention": not all(
            _is_plain(layer, runner.device) for layer in layers.values()
        ),
        "multimodal positions or masks": type(state) is not DefaultModelState
        or state.rope_state is not None
        or config.model_config.is_mm_prefix_lm,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "microbatches": parallel.use_ubatching,
        "sampling sharded by batch": runner.batch_sharder is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "auxiliary outputs": config.aux_output_config.enabled,
        "full CUDA graphs of mixed batches": compilation.cudagraph_mode.mixed_mode()
        == CUDAGraphMode.FULL,
        "attention fused with quantization": compilation.pass_config.fuse_attn_quant,
        "adaptive verification": spec.enable_adaptive_verification,
        f"{spec.rejection_sample_method} verification": spec.rejection_sample_method
        != "standard",
    }
    return next((name for name, found in present.items() if found), None)


class TreeAttention:
    """Takes over the attention of the target's layers, in the steps that need it."""

    def __init__(self, runner: Any, trees: TokenTrees):
        self.trees, self.nodes = trees, trees.trees.depths.shape[1]
        self.buffers = runner.input_buffers
        self.shared_for: object = None
        self.is_needed, self.works = False, dict[Geometry, Work]()
        for layer in trees.layers.values():
            sizes = layer.num_heads, layer.num_kv_heads, layer.head_size
            shape = Geometry.of(*sizes, runner.dtype.itemsize, runner.device)
            if shape not in self.works:
                shares = Shares.allocate(shape, runner.max_num_reqs, runner.device)
                self.works[shape] = Work(shape, shares, self.nodes)
            self._take_over(layer, shape)

    def prepare(self, batch: InputBatch) -> None:
        """Outside our graphs, a prefill with no drafts beside it is the base's."""
        self.is_needed = bool(
            batch.num_draft_tokens
            or batch.decode_graph_eligible
            or not batch.has_prefill
        )
        if not self.is_needed:
            return
        self.trees.spread(batch)
        longest = int(batch.num_scheduled_tokens.max())
        self._serve_up_to(SHORT_PREFILL if longest <= SHORT_PREFILL else self.nodes)

    def prepare_capture(self) -> None:
        self.is_needed = True
        self._serve_up_to(SHORT_PREFILL)
        self.trees.trees.slots.fill_(-1)

    def _share_out(self) -> bool:
        """In the first layer of a pass, so that a CUDA graph has it too."""
        if self.shared_for is (context := get_forward_context()):
            return False
        self.shared_for, starts = context, self.buffers.query_start_loc
        for shape, shares, most_rows, _ in self.works.values():
            share_out(starts, self.buffers.seq_lens, most_rows, shape, shares.table)
        return True

    def _serve_up_to(self, rows: int) -> None:
        for shape, work in self.works.items():
            if work.most_rows != rows:
                self.works[shape] = work._replace(most_rows=rows)

    def _take_over(self, layer: Attention, shape: Geometry) -> None:
        """This runs inside the base's attention op, which is never compiled."""
        stock: Any = layer.impl.forward

        @wraps(stock)
        def forward(*args: Any, output: torch.Tensor, **named: Any) -> torch.Tensor:
            _, query, _, _, cache, batch = args
            if not self.is_needed or batch is None or batch.max_query_len == 1:
                return stock(*args, output=output, **named)
            work = self.works[shape]
            if self._share_out():
                work = work._replace(is_settled=False)
            if batch.max_query_len > work.most_rows:
                stock(*args, output=output, **named)
            paged = Paged(
                cache.view(FP8) if cache.itemsize == 1 else cache,
                batch.block_table,
                batch.query_start_loc,
                batch.seq_lens,
                *cache_scales(layer),
            )
            scale, window = layer.impl.scale, layer.sliding_window
            tree_attention(query, paged, self.trees.trees, scale, window, output, work)
            return output

        vars(layer.impl)["forward"] = forward


def attach(runner: Any) -> None:
    speculator = runner.speculator
    everyone: Any = get_layers_from_vllm_config(runner.vllm_config, AttentionLayerBase)  # type: ignore[type-abstract]
    layers = {
        name: layer
        for name, layer in everyone.items()
        if name not in speculator.draft_attn_layer_names
    }
    if reason := reason_for_chains(runner, layers):
        logger.warning_once(
            "Drafts are chains: token trees do not work with %s.", reason
        )
        return
    trees = TokenTrees(
        layers,
        speculator.max_num_reqs,
        speculator.num_verified,
        speculator.num_speculative_steps,
        runner.device,
        speculator.ledger,
    )
    speculator.trees, attention = trees, TreeAttention(runner, trees)
    speculator.states = runner.req_states
    runner.rejection_sampler.take_trees(trees, runner.model_config.head_dtype)
    state = runner.model_state
    prepare, prepare_dummy = state.prepare_inputs, state.prepare_dummy_inputs

    # By now the cache slots have been worked out from the positions of a chain.
    @wraps(prepare)
    def prepare_inputs(batch: InputBatch, *args: Any) -> Any:
        attention.prepare(batch)
        return prepare(batch, *args)

    @wraps(prepare_dummy)
    def prepare_dummy_inputs(*args: Any) -> Any:
        attention.prepare_capture()
        return prepare_dummy(*args)

    state.prepare_inputs, state.prepare_dummy_inputs = (
        prepare_inputs,
        prepare_dummy_inputs,
    )
    logger.info_once("Drafts are trees of up to %d tokens.", speculator.num_verified)
