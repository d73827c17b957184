"""Foresees from configs what the runner would find in the target's loaded layers."""

from vllm.config import VllmConfig
from vllm.model_executor.drafters.layers import PLAIN_BACKENDS, PLAIN_CACHE_DTYPES
from vllm.v1.attention.backends.burst.latent import takes_sizes
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import MAX_HEAD_SIZE
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.latent import LATENT_BACKENDS
from vllm.v1.worker.gpu.spec_decode.burst.tree.support import why_config_needs_chains


def _why_backend_needs_chains(config: VllmConfig) -> str | None:
    """Left to itself, vLLM chooses a backend that takes trees on every card."""
    chosen, is_latent = config.attention_config.backend, config.model_config.use_mla
    name = chosen and chosen.name
    if name and name not in (LATENT_BACKENDS if is_latent else PLAIN_BACKENDS):
        return f"the attention backend is {name}"
    return None


def why_layers_need_chains(config: VllmConfig) -> str | None:
    target, cache = config.model_config, config.cache_config.cache_dtype
    features = {f"a {cache} cache": cache not in PLAIN_CACHE_DTYPES}
    if target.use_mla:
        text = target.hf_text_config
        sizes = text.kv_lora_rank, text.qk_rope_head_dim
        features[f"latents of {sizes[0]} and {sizes[1]}"] = not takes_sizes(*sizes)
    else:
        features |= {
            "ALiBi": target.uses_alibi,
            "chunks": target.attention_chunk_size is not None,
            f"heads wider than {MAX_HEAD_SIZE}": target.get_head_size() > MAX_HEAD_SIZE,
        }
    if found := next((name for name, has in features.items() if has), None):
        return f"the target's attention has {found}"
    return _why_backend_needs_chains(config) or why_config_needs_chains(config)
