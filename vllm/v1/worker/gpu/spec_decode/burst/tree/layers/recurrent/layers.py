"""Subclasses of vLLM's recurrent layers that run trees, inside their custom ops."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vllm.config import CacheConfig, VllmConfig
from vllm.config.burst.plan import with_vllm_k
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.burst.recurrent import TAPS, Heads, Record, States
from vllm.v1.attention.backends.burst.recurrent.conv import tree_conv
from vllm.v1.attention.backends.burst.recurrent.prefill import prefill
from vllm.v1.attention.backends.burst.recurrent.scan import Gates, tree_scan
from vllm.v1.attention.backends.burst.tree import Trees
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.recurrent.metadata import (
    TreeMetadata,
    TreeRequests,
    with_trees,
)

# Wider keys do not fit the shared memory of every card.
MAX_KEY_SIZE = 128
# Without prefix caching a request has one block, however long it gets.
ENDLESS = 1 << 30


class TreeRecurrentLayer(MambaBase):
    """It comes second among the bases, or Python would not let a layer change class."""

    prefix: str
    conv1d: Any
    cache_config: Any
    record: Record

    @classmethod
    @abstractmethod
    def heads_of(cls, layer: Any) -> Heads: ...

    @classmethod
    def why_not(cls, layer: Any) -> str | None:
        features = {
            f"a convolution of {layer.conv_kernel_size} taps": (
                layer.conv_kernel_size != TAPS
            ),
            f"the activation {layer.activation}": (
                layer.activation not in ("silu", "swish")
            ),
            f"keys wider than {MAX_KEY_SIZE}": (
                cls.heads_of(layer).key_size > MAX_KEY_SIZE
            ),
            "an 8-bit state": layer.get_state_dtype()[1].itemsize == 1,
        }
        found = next((name for name, has in features.items() if has), None)
        return found and f"the target's recurrent layers have {found}"

    def take_trees(self, trees: Trees, requests: TreeRequests) -> None:
        self.trees, self.tree_requests, self.num_spec = trees, requests, 0
        self.heads = self.heads_of(self)

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig | None:
        return super().get_kv_cache_config(with_vllm_k(vllm_config, 0))

    def states(self, block_table: torch.Tensor) -> States:
        windows, matrices = self.kv_cache
        cache: CacheConfig = self.cache_config
        return States(
            windows.transpose(1, 2) if is_conv_state_dim_first() else windows,
            matrices,
            block_table,
            (cache.enable_prefix_caching and cache.mamba_block_size) or ENDLESS,
        )

    @contextmanager
    def run_trees(
        self, x: torch.Tensor, gates: Gates, out: torch.Tensor
    ) -> Iterator[int | None]:
        """Run our rows, and yield the first of those that are left to vLLM, if any."""
        by_layer = get_forward_context().attn_metadata
        step = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        if not isinstance(step, TreeMetadata):
            yield 0
            return
        rows, weight = step.num_rows, self.conv1d.weight.squeeze(1)
        conv, states = (
            (x[:rows], weight, self.conv1d.bias),
            self.states(step.block_table),
        )
        common = states, step.requests, self.trees, self.record
        tree_conv(*conv, *common)
        tree_scan(self.heads, gates, *common, out[:rows])
        if step.prefills:
            prefill(*conv, self.heads, gates, states, step.prefills, out[:rows])
        by_layer[self.prefix] = step.rest
        try:
            yield None if step.rest is None else rows
        finally:
            by_layer[self.prefix] = step


class TreeDeltaNet(QwenGatedDeltaNetAttention, TreeRecurrentLayer):
    @classmethod
    def heads_of(cls, layer: QwenGatedDeltaNetAttention) -> Heads:
        heads = layer.num_v_heads // layer.tp_size, layer.num_k_heads // layer.tp_size
        return Heads(*heads, layer.head_k_dim, layer.head_v_dim, is_delta_net=True)

    def get_attn_backend(self) -> type[AttentionBackend]:
        return with_trees(super().get_attn_backend())

    def take_trees(self, trees: Trees, requests: TreeRequests) -> None:
        super().take_trees(trees, requests)
        self.enable_fused_gdn_spec_decode = False  # That op is for vLLM's chains.

    def _forward_core(
        self,
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        gates = Gates(a, self.dt_bias, self.A_log, b, self.beta_scale)
        with self.run_trees(mixed_qkv, gates, core_attn_out) as first:
            if first is not None:
                rest = mixed_qkv[first:], b[first:], a[first:], core_attn_out[first:]
                super()._forward_core(*rest)


class TreeMamba2(MambaMixer2, TreeRecurrentLayer):
    @classmethod
    def heads_of(cls, layer: MambaMixer2) -> Heads:
        heads = layer.num_heads // layer.tp_size, layer.n_groups // layer.tp_size
        return Heads(*heads, layer.ssm_state_size, layer.head_dim, is_delta_net=False)

    def get_attn_backend(self) -> type[AttentionBackend]:
        return with_trees(super().get_attn_backend())

    def conv_ssm_forward(
        self, projected_states: torch.Tensor, output: torch.Tensor
    ) -> None:
        """The projection ends with the convolution's channels, and then the steps."""
        sizes = [self.tped_conv_size, self.tped_dt_size]
        x, steps = projected_states[:, -sum(sizes) :].split(sizes, 1)
        gates = Gates(steps, self.dt_bias, self.A, self.D)
        with self.run_trees(x, gates, output) as first:
            if first is not None:
                super().conv_ssm_forward(projected_states[first:], output[first:])


# A subclass of one of these may compute something else, so only they are replaced.
SUBCLASSES: dict[type, type[TreeRecurrentLayer]] = {
    QwenGatedDeltaNetAttention: TreeDeltaNet,
    MambaMixer2: TreeMamba2,
}
