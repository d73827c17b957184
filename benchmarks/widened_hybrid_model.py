"""The model classes of a target that widened_hybrid.py has saved.

They are vLLM's own Qwen3.5 classes with a Llama's attention, and they take the place of
those classes, so that vLLM gives them the same defaults. They run on one GPU.
"""

import sys
from bisect import bisect_left
from collections import defaultdict
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

from benchmarks.widened import Widener
from benchmarks.widened_hybrid import Layout
from vllm import ModelRegistry
from vllm.model_executor.models.llama import LlamaAttention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheGroup

# vLLM has a module of these layers for each platform.
STOCK = sys.modules[Qwen3_5ForCausalLM.__module__]
FP8, FP8_MAX, BLOCK = torch.float8_e4m3fn, 448, 128
# The weights that write to the residual stream. Where they are random they are so small
# that fp32 loses what they add. They are not zero, since no checkpoint's scale is.
WRITERS = "out_proj.weight", "o_proj.weight", "down_proj.weight", "w2_weight"
SILENT = 2.0**-40
# Silent layers take turns with this many sets of weights. Many times the L2 cache is
# read between two turns, so each layer still reads all of its bytes from memory.
WEIGHT_SETS = 4


def layout_of(config):
    return Layout(**config.widening["layout"])


def llama_attention(config, *, cache_config, quant_config, prefix, **unused):
    return LlamaAttention(
        config,
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.max_position_embeddings,
        quant_config,
        cache_config=cache_config,
        prefix=prefix,
    )


class InsertedLayer(nn.Module):
    """Attention with no MLP."""

    def __init__(self, vllm_config, prefix):
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.input_layernorm = STOCK.Qwen3_5RMSNorm(
            config.hidden_size, eps=config.rms_norm_eps
        )
        self.self_attn = llama_attention(
            config,
            cache_config=vllm_config.cache_config,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.self_attn",
        )

    def forward(self, hidden_states, residual, positions):
        hidden_states, residual = self.input_layernorm(hidden_states, residual)
        return self.self_attn(positions, hidden_states), residual


def share_silent_weights(layer, has_real_mlp, sets):
    """`sets` has the earlier layers' weights, by name, from the oldest."""
    mlp = () if has_real_mlp else ("mlp.gate_up_proj", "mlp.down_proj")
    for name, weight in layer.named_parameters():
        is_silent = name.startswith(("linear_attn", "mlp.experts", *mlp))
        if is_silent and name.endswith("weight") and weight.dim() > 1:
            if len(sets[name]) == WEIGHT_SETS:
                weight.data = sets[name].pop(0)
            sets[name].append(weight.data)


def build_layer(stock_layer, sets, vllm_config, layer_type, prefix):
    config, index = vllm_config.model_config.hf_text_config, extract_layer_index(prefix)
    layout = layout_of(config)
    if index in layout.inserted:
        return InsertedLayer(vllm_config, prefix)
    if index in layout.mlps and hasattr(config, "num_experts"):
        # The small model's MLP is this layer's shared expert.
        size = config.widening["small"]["intermediate_size"]
        with patch.object(config, "shared_expert_intermediate_size", size):
            layer = stock_layer(vllm_config, layer_type, prefix)
    else:
        layer = stock_layer(vllm_config, layer_type, prefix)
    share_silent_weights(layer, index in layout.mlps, sets)
    return layer


def store(layer, x):
    """Scales are powers of two, which DeepGEMM would otherwise round them to."""
    if layer.weight.dtype == FP8:
        blocks = x.view(len(x) // BLOCK, BLOCK, -1, BLOCK)
        largest = blocks.abs().amax((1, 3), keepdim=True).clamp(min=SILENT)
        scales = (largest / FP8_MAX).log2().ceil().exp2()
        layer.weight_scale_inv.copy_(scales[:, 0, :, 0])
        x = (blocks / scales).view_as(x)
    layer.weight.copy_(x)


def randomize(model):
    """Give every layer random weights, and silence it. Norms stay as built."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A head then forgets over about 6 to 100 tokens.
            weight.uniform_(1, 16).log_()
        elif name.endswith("dt_bias"):
            weight.fill_(0.01).log_()
        elif name.endswith("weight") and weight.dim() > 1:
            spread = SILENT if name.endswith(WRITERS) else weight.shape[-1] ** -0.5
            if weight.dtype == FP8:
                codes = torch.empty_like(weight, dtype=torch.bfloat16).normal_(0, 64)
                weight.copy_(codes.clamp_(-FP8_MAX, FP8_MAX))
                model.get_parameter(f"{name}_scale_inv").fill_(spread / 64)
            else:
                weight.normal_(0, spread)


class SmallModel:
    """Puts the small model's tensors into the layers of a silent one."""

    def __init__(self, config, tensors, device):
        small = config.widening["small"]
        # Where there are experts, the shared one is exactly as wide as the small MLP.
        shape = {"intermediate_size": small["intermediate_size"]} | config.to_dict()
        self.widener, self.config = Widener(small, shape, device), config
        self.tensors = {name: x.to(device).float() for name, x in tensors}

    def widen(self, name, factor=1):
        name = f"model.{name}.weight"
        return self.widener.widen_with_filler(name, self.tensors[name] * factor, False)

    def readers(self, layer, norm, names):
        """They take the norm's weights, since a small one is lost in Qwen's 1 + w."""
        weights = self.tensors[f"model.{layer}.{norm}.weight"] * self.widener.share**0.5
        return torch.cat([self.widen(f"{layer}.{name}", weights) for name in names])

    def place_attention(self, layer, attention):
        names = [f"self_attn.{part}_proj" for part in "qkv"]
        store(attention.qkv_proj, self.readers(layer, "input_layernorm", names))
        store(attention.o_proj, self.widen(f"{layer}.self_attn.o_proj"))

    def place_mlp(self, layer, mlp):
        names, gain = ["mlp.gate_proj", "mlp.up_proj"], 1
        if hasattr(mlp, "shared_expert"):
            mlp.shared_expert_gate.weight.zero_()  # Its sigmoid is then a half.
            mlp, gain = mlp.shared_expert, 2
        store(mlp.gate_up_proj, self.readers(layer, "post_attention_layernorm", names))
        store(mlp.down_proj, self.widen(f"{layer}.mlp.down_proj", gain))

    def spread_routes(self, layers, layout):
        """Each router gives all channels of the real stream an equal say."""
        sizes = self.tensors["channel_sizes"]
        for index, layer in enumerate(layers):
            if index not in layout.inserted:
                passed = 2 * bisect_left(layout.mlps, index) + (index in layout.mlps)
                layer.mlp.gate.weight[:, : sizes.shape[1]].div_(sizes[passed])

    def place(self, model):
        layers, layout = model.model.layers, layout_of(self.config)
        for small, index in enumerate(layout.attentions):
            self.place_attention(f"layers.{small}", layers[index].self_attn)
            self.place_mlp(f"layers.{small}", layers[layout.mlps[small]].mlp)
        if hasattr(self.config, "num_experts"):
            self.spread_routes(layers, layout)
        store(model.model.embed_tokens, self.widen("embed_tokens"))
        model.model.norm.weight.copy_(self.widen("norm") - 1)
        tied = self.tensors["model.embed_tokens.weight"]
        head = self.tensors.get("lm_head.weight", tied)
        store(model.lm_head, self.widener.head(head, self.config.widening["unlikely"]))


class Widened:
    def __init__(self, *, vllm_config, prefix=""):
        layer = partial(build_layer, STOCK.Qwen3_5DecoderLayer, defaultdict(list))
        with patch.multiple(
            STOCK, Qwen3_5DecoderLayer=layer, Qwen3NextAttention=llama_attention
        ):
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    @torch.no_grad()
    def load_weights(self, weights):
        """vLLM has seeded the device's generator, so all engines get the same model."""
        with set_default_torch_dtype(torch.float32):
            randomize(self)
            SmallModel(self.config, weights, self.lm_head.weight.device).place(self)


class WidenedHybrid(Widened, Qwen3_5ForCausalLM):
    @classmethod
    def get_kv_cache_groups(cls, vllm_config, layer_configs):
        """Keep the public model's groups, and give the inserted layers one more.

        With all attention in one group, vLLM would pad the states by a third.
        """
        indices = layout_of(vllm_config.model_config.hf_text_config).inserted
        public, inserted = {}, {}
        for name, layer in layer_configs.items():
            is_inserted = not layer.is_draft and extract_layer_index(name) in indices
            (inserted if is_inserted else public)[name] = layer
        groups = get_kv_cache_groups(vllm_config, public)
        return [*groups, KVCacheGroup.from_layers(inserted)]


class WidenedMoe(Widened, Qwen3_5MoeForCausalLM):
    pass


def register():
    ModelRegistry.register_model("Qwen3_5ForCausalLM", WidenedHybrid)
    ModelRegistry.register_model("Qwen3_5MoeForCausalLM", WidenedMoe)
