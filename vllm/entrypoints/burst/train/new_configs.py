"""Works out a new draft's config.json from its target."""

import math
from typing import Any, cast

import numpy as np

from vllm.config import ModelConfig
from vllm.model_executor.drafters.description import DEFAULT_ROPE_BASE
from vllm.tokenizers import cached_tokenizer_from_config

Json = dict[str, Any]

NUM_LAYERS, NUM_TAPS, BLOCK_SIZE = 5, 5, 8
EAGLE_DEPTH, EAGLE_VOCAB_SIZE = 3, 32_000
# From this hidden size up, a draft has the proportions of the public ones.
LARGE = 2048


def dflash_config(target: ModelConfig) -> Json:
    """The config is in z-lab's format, which stock vLLM and SGLang load."""
    depth = target.get_total_num_hidden_layers()
    taps = np.linspace(min(1, depth - 1), max(depth - 2, 0), NUM_TAPS).round()
    return _layer_config(target) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": min(NUM_LAYERS, depth),
        "num_target_layers": depth,
        "block_size": BLOCK_SIZE,
        "dflash_config": {
            "mask_token_id": mask_token(target),
            "target_layer_ids": sorted({int(tap) for tap in taps}),
        },
    }


def with_head(dflash: Json, method: str, sample_from_anchor: bool = False) -> Json:
    """Turn the config of a DFlash draft in z-lab's format into `method`'s."""
    size, options = dflash["hidden_size"], dflash["dflash_config"]
    rank = 256 if size >= LARGE else 32
    if method == "dflash2":
        options = options | {
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(size, 16),
            "selector_rank": rank,
            "selector_top_k": 16,
        }
        return dflash | {
            "architectures": ["DFlash2DraftModel"],
            "dflash_config": options,
        }
    flat = {key: value for key, value in dflash.items() if key != "dflash_config"}
    return flat | options | {
        "architectures": ["Qwen3DSparkModel"],
        "sample_from_anchor": sample_from_anchor,
        "markov_rank": rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }  # fmt: skip


def eagle3_config(target: ModelConfig) -> Json:
    """The config is in the format of `speculators`."""
    layer: Json = _layer_config(target) | {
        "model_type": "llama",
        "num_hidden_layers": 1,
    }
    if layer["hidden_size"] < LARGE:
        layer["intermediate_size"] *= 2
    # A head of its own must leave out half of the tokens to be worth storing.
    vocab_size = target.get_vocab_size()
    head_size = EAGLE_VOCAB_SIZE if vocab_size >= 2 * EAGLE_VOCAB_SIZE else vocab_size
    # transformers' Llama wants a number of heads that divides the hidden size.
    if layer["hidden_size"] % layer["num_attention_heads"]:
        layer["model_type"] = "qwen3"
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {"proposal_type": "greedy", "speculative_tokens": EAGLE_DEPTH}
            ],
            "verifier": {
                "name_or_path": target.model,
                "architectures": target.architectures,
            },
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": head_size,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": eagle3_taps(target),
        "dtype": "bfloat16",
    }


def eagle3_taps(target: ModelConfig) -> list[int]:
    """These are vLLM's defaults, unless a shallow target makes two of them one."""
    depth = target.get_total_num_hidden_layers()
    usual = sorted({2, depth // 2, depth - 3})
    return usual if len(usual) == 3 else [1, 2, 3]


def mask_token(target: ModelConfig) -> int:
    """Choose a special token that chats do not use, or else the last of all."""
    tokenizer = cast(Any, cached_tokenizer_from_config(target))
    size, template = (
        target.get_vocab_size(),
        str(getattr(tokenizer, "chat_template", "")),
    )
    in_use = {getattr(tokenizer, f"{n}_token_id", None) for n in ("bos", "eos", "pad")}
    spare = [
        ("mask" in token.lower(), number)
        for token, number in tokenizer.get_added_vocab().items()
        if number < size and number not in in_use and token not in template
    ]
    return max(spare)[1] if spare else size - 1


def _layer_config(target: ModelConfig) -> Json:
    """The target's attention heads are kept, since they divide among its ranks."""
    text, size = target.hf_text_config, target.get_hidden_size()
    num_heads, head_dim = text.num_attention_heads, target.get_head_size()
    num_kv_heads = target.get_total_num_kv_heads()
    if target.use_mla:
        num_kv_heads = math.gcd(num_heads, 8)
    rope = getattr(text, "rope_parameters", None) or {}
    return {
        "hidden_size": size,
        "intermediate_size": math.ceil(size * (3 if size >= LARGE else 2) / 128) * 128,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim if head_dim in (64, 128) else 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": rope.get("rope_theta", DEFAULT_ROPE_BASE),
        },
        "max_position_embeddings": max(
            getattr(text, "max_position_embeddings", 0), target.max_model_len
        ),
        "vocab_size": target.get_vocab_size(),
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }
