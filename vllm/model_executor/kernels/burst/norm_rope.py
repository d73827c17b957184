"""One launch does the per-head RMS norm and rotary embedding of queries and keys."""

import torch

from vllm.triton_utils import tl, triton

HEADS_PER_PROGRAM = 8  # This and the warp count are guesses.


@triton.jit
def _weight(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    is_q: tl.tensor,
) -> tl.tensor:
    for_q = tl.load(q_ptr + channel, exists, 0.0).to(tl.float32)
    for_k = tl.load(k_ptr + channel, exists, 0.0).to(tl.float32)
    return tl.where(is_q, for_q, for_k)


@triton.jit
def load_rotated(
    source: tl.tensor,  # [heads, 1] where each starts
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    eps: tl.tensor,
    is_q: tl.tensor,
    wanted: tl.tensor,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    NEOX: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns both halves of each normed and rotated pair, and their channels."""
    pair = tl.arange(0, PAIRS)[None, :]
    rotates, exists = pair < ROTARY // 2, pair < DIM // 2  # Others rotate by 0.
    if NEOX:
        left, right = pair, pair + DIM // 2
        if ROTARY < DIM:
            left = tl.where(rotates, pair, pair + ROTARY // 2)
            right = tl.where(rotates, pair + ROTARY // 2, right)
    else:
        left, right = 2 * pair, 2 * pair + 1
    a = tl.load(source + left, exists & wanted, 0.0).to(tl.float32)
    b = tl.load(source + right, exists & wanted, 0.0).to(tl.float32)
    cos = tl.load(angles_ptr + pair, rotates, 1.0).to(tl.float32)
    sin = tl.load(angles_ptr + pair + ROTARY // 2, rotates, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / DIM + eps)
    a *= scale * _weight(q_weight_ptr, k_weight_ptr, left, exists, is_q)
    b *= scale * _weight(q_weight_ptr, k_weight_ptr, right, exists, is_q)
    return a * cos - b * sin, b * cos + a * sin, left, right


@triton.jit(do_not_specialize=["num_tokens"])
def _norm_rope_kernel(
    heads_ptr: tl.tensor,  # [layers, tokens, Q_HEADS + K_HEADS, DIM]
    layer_stride: tl.tensor,
    token_stride: tl.tensor,
    q_weight_ptr: tl.tensor,  # [DIM]
    k_weights_ptr: tl.tensor,  # [layers, DIM]
    cos_sin_ptr: tl.tensor,  # [max positions, ROTARY]
    positions_ptr: tl.tensor,  # [tokens]
    q_ptr: tl.tensor,  # out [layers, tokens, Q_HEADS, DIM]
    k_ptr: tl.tensor,  # out [layers, tokens, K_HEADS, DIM]
    num_tokens: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    NEOX: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    token, layer = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    exists = (tl.arange(0, PAIRS)[None, :] < DIM // 2) & (head < Q_HEADS + K_HEADS)
    is_q, is_k = exists & (head < Q_HEADS), exists & (head >= Q_HEADS)
    a, b, left, right = load_rotated(
        heads_ptr + layer * layer_stride + token * token_stride + head * DIM,
        q_weight_ptr,
        k_weights_ptr + layer * DIM,
        cos_sin_ptr + tl.load(positions_ptr + token) * ROTARY,
        eps,
        head < Q_HEADS,
        exists,
        DIM,
        ROTARY,
        NEOX,
        PAIRS,
    )
    row = layer * num_tokens + token
    if Q_HEADS > 0:
        q_out = q_ptr + (row * Q_HEADS + head) * DIM
        tl.store(q_out + left, a, is_q)
        tl.store(q_out + right, b, is_q)
    k_out = k_ptr + (row * K_HEADS + head - Q_HEADS) * DIM
    tl.store(k_out + left, a, is_k)
    tl.store(k_out + right, b, is_k)


def _allocate(heads: torch.Tensor, k_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    layers, tokens, count, dim = heads.shape
    return (
        heads.new_empty(layers, tokens, count - k_heads, dim),
        heads.new_empty(layers, tokens, k_heads, dim),
    )


def norm_rope_triton(
    heads: torch.Tensor,
    q_weight: torch.Tensor,
    k_weights: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    k_heads: int,
    eps: float,
    neox: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    layers, tokens, count, dim = heads.shape
    assert heads.stride()[2:] == (dim, 1) or (count, heads.stride(3)) == (1, 1)
    q, k = _allocate(heads, k_heads)
    _norm_rope_kernel[tokens, triton.cdiv(count, HEADS_PER_PROGRAM), layers](
        heads,
        heads.stride(0),
        heads.stride(1),
        q_weight,
        k_weights,
        cos_sin,
        positions,
        q,
        k,
        tokens,
        eps,
        Q_HEADS=count - k_heads,
        K_HEADS=k_heads,
        DIM=dim,
        ROTARY=cos_sin.shape[1],
        NEOX=neox,
        HEADS=HEADS_PER_PROGRAM,
        PAIRS=triton.next_power_of_2(dim // 2),
        num_warps=2,
    )
    return q, k


def norm_rope_reference(
    heads: torch.Tensor,
    q_weight: torch.Tensor,
    k_weights: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    k_heads: int,
    eps: float,
    neox: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.rms_norm(heads.float(), heads.shape[-1:], eps=eps)
    x[:, :, :-k_heads] *= q_weight
    x[:, :, -k_heads:] *= k_weights[:, None, None]
    cos, sin = cos_sin[positions, None].float().chunk(2, -1)
    rotary = x[..., : cos_sin.shape[1]]
    a, b = rotary.chunk(2, -1) if neox else (rotary[..., ::2], rotary[..., 1::2])
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    q, k = _allocate(heads, k_heads)
    return q.copy_(x[:, :, :-k_heads]), k.copy_(x[:, :, -k_heads:])


# (heads, q_weight, k_weights, cos_sin, positions, k_heads, eps, neox) -> (q, k).
# The last `k_heads` heads are keys. As an op, it is opaque to torch.compile.
norm_rope = torch.library.custom_op(
    "burst::norm_rope", norm_rope_reference, mutates_args=()
)
norm_rope.register_kernel("cuda", norm_rope_triton)
norm_rope.register_fake(
    lambda heads, q_weight, k_weights, cos_sin, positions, k_heads, eps, neox: (
        _allocate(heads, k_heads)
    )
)
