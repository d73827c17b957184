"""DFlash2 convolves causally along a block, with taps that depend on the row."""

import torch

from vllm.triton_utils import tl, triton

CHANNELS_PER_PROGRAM = 512  # This and the warp count are guesses.


@triton.jit
def _block_conv_kernel(
    x_ptr: tl.tensor,  # [blocks * WIDTH, CHANNELS]
    x_stride: tl.tensor,
    base_ptr: tl.tensor,  # [TAPS, CHANNELS]
    dynamic_ptr: tl.tensor,  # [blocks * WIDTH, TAPS * GROUPS]
    dynamic_stride: tl.tensor,
    out_ptr: tl.tensor,  # out [blocks * WIDTH, CHANNELS]
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    exists = channel < CHANNELS
    of_group = dynamic_ptr + row * dynamic_stride + channel // (CHANNELS // GROUPS)
    total = tl.zeros([TILE], tl.float32)
    for lag in tl.static_range(TAPS):
        tap = tl.load(base_ptr + lag * CHANNELS + channel, exists, 0.0).to(tl.float32)
        tap += tl.load(of_group + lag * GROUPS, exists, 0.0).to(tl.float32)
        in_block = exists & (row % WIDTH >= lag)
        total += tap * tl.load(x_ptr + (row - lag) * x_stride + channel, in_block, 0.0)
    tl.store(out_ptr + row * CHANNELS + channel, total, exists)


def block_conv_triton(
    x: torch.Tensor, base: torch.Tensor, dynamic: torch.Tensor, width: int
) -> torch.Tensor:
    assert x.stride(1) == dynamic.stride(1) == 1 and base.is_contiguous()
    taps, channels = base.shape
    out = x.new_empty(x.shape)
    _block_conv_kernel[len(x), triton.cdiv(channels, CHANNELS_PER_PROGRAM)](
        x,
        x.stride(0),
        base,
        dynamic,
        dynamic.stride(0),
        out,
        WIDTH=width,
        TAPS=taps,
        GROUPS=dynamic.shape[1] // taps,
        CHANNELS=channels,
        TILE=CHANNELS_PER_PROGRAM,
        num_warps=2,
    )
    return out


def block_conv_reference(
    x: torch.Tensor, base: torch.Tensor, dynamic: torch.Tensor, width: int
) -> torch.Tensor:
    by_group = dynamic.float().unflatten(1, (len(base), -1))
    taps = base + by_group.repeat_interleave(x.shape[1] // by_group.shape[2], 2)
    blocks, taps = x.unflatten(0, (-1, width)), taps.unflatten(0, (-1, width))
    total = blocks * taps[:, :, 0]
    for lag in range(1, min(len(base), width)):
        total[:, lag:] += blocks[:, :-lag] * taps[:, lag:, lag]
    return total.flatten(0, 1).to(x.dtype)


# (x, base, dynamic, width) -> y, where for t in a block of `width` rows
# y[t, c] = sum over u <= t of (base[u, c] + dynamic[t, u, group of c]) * x[t - u, c].
block_conv = torch.library.custom_op(
    "burst::block_conv", block_conv_reference, mutates_args=()
)
block_conv.register_kernel("cuda", block_conv_triton)
block_conv.register_fake(lambda x, base, dynamic, width: x.new_empty(x.shape))
