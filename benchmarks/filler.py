"""Gives a widened pair a filler token, which costs what any token does and is not seen.

SmolLM2 writes noise beyond 8,192 tokens, so a long context cannot be made of text. With
filler before a short prompt, every layer reads a long cache, and the pair still writes
and drafts what it would for the prompt alone.

Two added channels of the residual stream say whether a token is text or filler. From
them, an added rotary pair in each head scores filler far below any text.
"""

import torch

# The channels of the stream, and their values in the embeddings. That of text is too
# small to change a norm.
IS_TEXT, IS_FILLER = -1, -2
TEXT_MARK, FILLER_MARK = 2.0**-12, 64.0
# A model with no head norms has these weights. Scores must fall by tens even where the
# stream is largest, and stay below 1e8, beyond which fp32 softmax kernels overflow.
QUERY_WEIGHT, KEY_WEIGHT = 2.0**12, 2.0**14
# A draft may be quantized to FP8, so its norms give the gain, and its matrices do not.
NORM_GAINS = {"input_layernorm": 2.0**7, "q_norm": 2.0**16, "k_norm": 2.0**10}


def padded(prompt: list[int], num_tokens: int, vocab_size: int) -> list[int]:
    """The filler is the last token of the widened vocabulary."""
    return [vocab_size - 1] * (num_tokens - len(prompt)) + prompt


def hide_filler(
    kind: str, wide: torch.Tensor, head_dim: int, has_head_norms: bool
) -> torch.Tensor:
    """Change the widened weights of a module, whose name ends in `kind`.

    The slowest rotary pair turns by a quarter in 131,072 tokens, with SmolLM2's base.
    Keys start an eighth ahead of queries, so that their product keeps its sign.
    """
    pair = [head_dim // 2 - 1, head_dim - 1]
    match kind:
        case "embed_tokens":
            wide[:-1, IS_TEXT], wide[-1, IS_FILLER] = TEXT_MARK, FILLER_MARK
        case "fc":
            wide[IS_FILLER, IS_FILLER] = wide.max()
        case "q_proj" | "k_proj":
            heads, spread = wide.view(-1, head_dim, wide.shape[1]), float(wide.std())
            heads[:, pair] = 0
            if kind == "q_proj":
                weight = spread / 8 if has_head_norms else QUERY_WEIGHT
                heads[:, pair[0], IS_TEXT] = weight
            else:
                heads[:, pair, IS_FILLER] = -spread if has_head_norms else -KEY_WEIGHT
        case "input_layernorm" if has_head_norms:
            wide[IS_TEXT] = NORM_GAINS[kind]
        case "q_norm" | "k_norm":
            wide[pair] = NORM_GAINS[kind]
    return wide
