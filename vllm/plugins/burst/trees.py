"""Has a runner's target take token trees, if it can."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch

from vllm.config import CUDAGraphMode, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.drafters.layers import cache_scales, has_plain_cache
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.burst.tree import Paged, Trees, tree_attention
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.spec_decode.burst.speculator import BlockSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.tree import TokenTrees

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


def _attend_to_trees(layer: Attention, trees: Trees) -> None:
    """This runs inside the base's attention op, which is never compiled."""
    stock: Any = layer.impl.forward

    @wraps(stock)
    def forward(*args: Any, output: torch.Tensor, **named: Any) -> torch.Tensor:
        _, query, _, _, cache, batch = args
        if batch is None or batch.max_query_len == 1:
            return stock(*args, output=output, **named)
        if batch.max_query_len > trees.depths.shape[1]:
            stock(*args, output=output, **named)
        else:
            output.zero_()  # For the padding, which is in no request.
        paged = Paged(
            cache.view(FP8) if cache.itemsize == 1 else cache,
            batch.block_table,
            batch.query_start_loc,
            batch.seq_lens,
            *cache_scales(layer),
        )
        tree_attention(
            query, paged, trees, layer.impl.scale, layer.sliding_window, output
        )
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
    )
    speculator.trees = runner.rejection_sampler.trees = trees
    for layer in layers.values():
        _attend_to_trees(layer, trees.trees)
    prepare = runner.model_state.prepare_inputs

    # By now the cache slots have been worked out from the positions of a chain.
    @wraps(prepare)
    def prepare_inputs(batch: Any, *args: Any) -> Any:
        trees.spread(batch)
        return prepare(batch, *args)

    runner.model_state.prepare_inputs = prepare_inputs
    logger.info_once("Drafts are trees of %d tokens.", speculator.num_verified)
