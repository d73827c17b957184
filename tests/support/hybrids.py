"""Tiny hybrids with long memories and four likely tokens, for trees to be accepted."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import tiny
from tests.support.families import EXPERTS, QWEN, SHAPE
from tests.support.quantized import nvfp4, quantize

LONG = tiny.WIDE | dict(max_position_embeddings=4096)
# The shapes that vLLM's own kernels take on a GPU.
DELTA_NET = QWEN | LONG | dict(linear_key_head_dim=128, linear_value_head_dim=128)
SMALL_DELTA_NET = (
    QWEN | tiny.WIDE | dict(linear_num_key_heads=2, linear_num_value_heads=4)
)
MOE = dict(EXPERTS, num_experts=4, shared_expert_intermediate_size=32)
IMAGE_TOKENS = dict(
    image_token_id=500,
    vision_start_token_id=501,
    vision_end_token_id=502,
    video_token_id=503,
)
IMAGE_WORDS = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"
IMAGE_PROMPT = "7 8 <|vision_start|><|image_pad|><|vision_end|> 9 10"


def qwen3_5(shape):
    """Qwen3.8-27B's layers, inside the vision model that they are published in."""
    vision = dict(
        depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64
    )
    config = hf.Qwen3_5Config(text_config=shape, vision_config=vision, **IMAGE_TOKENS)
    return hf.Qwen3_5ForConditionalGeneration(config)


def qwen3_5_moe(shape):
    return hf.Qwen3_5MoeForCausalLM(hf.Qwen3_5MoeTextConfig(**shape | MOE))


def qwen3_next(shape):
    """Its projections interleave the heads, and its positions are plain."""
    rope = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25)
    config = hf.Qwen3NextConfig(**shape | MOE | dict(rope_parameters=rope))
    return hf.Qwen3NextForCausalLM(config)


def nemotron_h(_):
    config = hf.NemotronHConfig(
        **SHAPE | LONG,
        hybrid_override_pattern="M*M-",
        mamba_num_heads=4,
        mamba_head_dim=32,
        ssm_state_size=32,
        n_groups=2,
        chunk_size=32,
    )
    return hf.NemotronHForCausalLM(config)


def save(make, folder, shape=SMALL_DELTA_NET):
    def slow_decay(tensors):
        return {name: x - 3 * name.endswith("A_log") for name, x in tensors.items()}

    torch.manual_seed(2)
    folder = tiny.save(make(shape), folder)
    tiny.rewrite(folder, lambda tensors: tiny.four_likely(slow_decay(tensors)))
    return folder


def in_nvfp4(folder):
    """A delta net's inputs stay in 16 bits. `folder` keeps the rounded values."""
    return quantize(folder, nvfp4, ["in_proj", "conv1d", "visual"])


def add_processor(folder):
    """Each token is its own number, but for those that mark images."""
    words = dict(zip(IMAGE_TOKENS.values(), IMAGE_WORDS, strict=True))
    vocabulary = {words.get(n, str(n)): n for n in range(tiny.WIDE["vocab_size"])}
    splitter = Tokenizer(models.WordLevel(vocabulary, unk_token="0"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    splitter.add_special_tokens(list(IMAGE_WORDS))
    pixels = dict(patch_size=16, size=dict(shortest_edge=64**2, longest_edge=192**2))
    hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**pixels),
        hf.PreTrainedTokenizerFast(tokenizer_object=splitter),
        hf.Qwen3VLVideoProcessor(**pixels),
    ).save_pretrained(folder)
    return folder
