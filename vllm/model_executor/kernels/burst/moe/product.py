"""`multiply` is the inner product of both kernels. layout.py defines an octet.

Each warp takes its own share of the depth, as one batch of the product. Weights are
ordered so that a thread widens the very words whose values it gives to the tensor
cores. They are widened two at a time, to tiny bf16 numbers that their scales enlarge.
"""

from vllm.model_executor.kernels.burst.moe.layout import Format
from vllm.triton_utils import tl, triton

NVFP4 = tl.constexpr(Format.NVFP4.value)
FOR_FP8 = tl.constexpr(Format.MXFP4_FOR_FP8.value)
# Scaled weights are 2**32 too small, which lets a scale be as large as 2**33.
RESCALE = tl.constexpr(2.0**32)


@triton.jit
def _pick_bytes(
    low: tl.tensor, high: tl.tensor, picks: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Returns the four of eight bytes that the low nibbles of `picks` name."""
    if PTX:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [low, high, picks],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        picked = 0
        for index in tl.static_range(4):
            pick = picks >> 4 * index & 15
            byte = tl.where(pick < 4, low, high) >> pick % 4 * 8 & 255
            picked |= byte << 8 * index
    return picked


@triton.jit
def _halves(pairs: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Returns each word's two bf16 numbers, [..., 2]. The interpreter gets fp32."""
    if PTX:  # It costs no instruction, and keeps each pair in one register.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;",
            "=h,=h,r",
            [pairs],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
        halves = tl.join(low, high)
    else:
        halves = tl.join(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
    return halves


@triton.jit
def _to_bf16(words: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Returns one nibble of each half of a word, as bf16 times 2**-126.

    The product makes two copies of it: one gives the sign, and one the other bits.
    """
    copies = (words & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT)
    return copies & (0x81C081C0 - (1 << 32))


@triton.jit
def _widen(words: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Maps [warps, depth / 16, octets * 16] to [warps, outputs, depth] * 2**-126."""
    WARPS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1]
    OCTETS: tl.constexpr = words.shape[2] // 16
    words = words.reshape(WARPS, RUNS, OCTETS, 4, 4).permute(0, 2, 4, 1, 3)
    words = words.reshape(WARPS, 8, OCTETS // 2, RUNS, 4)
    first = tl.join(_to_bf16(words, 0), _to_bf16(words, 4))
    second = tl.join(_to_bf16(words >> 8, 0), _to_bf16(words >> 8, 4))
    values = _halves(tl.join(first, second), PTX).permute(0, 2, 6, 1, 3, 5, 4, 7)
    return values.reshape(WARPS, OCTETS * 8, RUNS * 16)


@triton.jit
def _four_weights(picks: tl.tensor, signs: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Returns [..., 2] pairs of bf16, whose low bytes count steps of 2**-133."""
    zero = tl.zeros_like(picks)
    sizes = _pick_bytes(zero + 0x30201000, zero + (0xC0806040 - (1 << 32)), picks, PTX)
    signs &= 0x80808080 - (1 << 32)
    first = _pick_bytes(sizes, signs, zero + 0x5140, PTX)
    return tl.join(first, _pick_bytes(sizes, signs, zero + 0x7362, PTX))


@triton.jit
def _widen_for_fp8(words: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Maps [warps, depth / 16, octets * 16] to [warps, outputs, depth] * 2**-128."""
    WARPS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] // 4
    OCTETS: tl.constexpr = words.shape[2] // 16
    words = words.reshape(WARPS, RUNS, 4, OCTETS, 4, 2, 2).permute(0, 3, 2, 6, 1, 5, 4)
    words = words.reshape(WARPS, 8, OCTETS // 2, 2, RUNS * 2, 4)
    words = words.permute(0, 2, 3, 1, 4, 5).reshape(WARPS, OCTETS * 8, RUNS * 2, 4)
    picks = words & 0x77777777
    first = _four_weights(picks, words << 4, PTX)
    pairs = tl.join(first, _four_weights(picks >> 16, words, PTX))
    values = _halves(pairs, PTX).permute(0, 1, 2, 5, 3, 4, 6)
    return values.reshape(WARPS, OCTETS * 8, RUNS * 64)


@triton.jit
def _widen_scales(
    pairs: tl.tensor, FORMAT: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Maps [warps, groups, octets * 4] byte pairs to [warps, outputs, groups, 1]."""
    WARPS: tl.constexpr = pairs.shape[0]
    GROUPS: tl.constexpr = pairs.shape[1]
    OCTETS: tl.constexpr = pairs.shape[2] // 4
    pairs = pairs.reshape(WARPS, GROUPS, 8, OCTETS // 2).to(tl.int32)
    zero = tl.zeros_like(pairs)
    pairs = _pick_bytes(pairs, zero, zero + 0x4140, PTX)
    if FORMAT == NVFP4:  # Multiplying, unlike adding to the exponent, keeps subnormals.
        scales = _halves(pairs << 4, PTX) * 2.0**120 * 2.0**94
    elif FORMAT == FOR_FP8:
        scales = _halves((pairs + 0x00010001 * (127 + 96)) << 7, PTX)
    else:
        scales = _halves(pairs << 7, PTX) * 2.0**94
    return scales.permute(0, 3, 4, 2, 1).reshape(WARPS, OCTETS * 8, GROUPS, 1)


@triton.jit
def _reorder(operand: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Reorders each 32 columns, so that each thread is asked for those that it holds.

    Any order gives the same product. This one keeps the weights in their registers.
    """
    WARPS: tl.constexpr = operand.shape[0]
    ROWS: tl.constexpr = operand.shape[1]
    RUNS: tl.constexpr = operand.numel // (WARPS * 32)
    if FORMAT == FOR_FP8:
        reordered = operand.reshape(WARPS, RUNS, 2, 4, 2, 2).permute(0, 1, 4, 3, 2, 5)
    else:
        reordered = operand.reshape(WARPS, RUNS, 2, 2, 4, 2).permute(0, 1, 3, 4, 2, 5)
    return reordered.reshape(WARPS, ROWS, RUNS // ROWS * 32)


@triton.jit
def _places(
    first: tl.tensor, JUMP: tl.constexpr, OCTETS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Returns a tile's offsets, SIZE an octet. Its halves may start JUMP apart."""
    index = tl.arange(0, OCTETS * SIZE)
    if JUMP:
        index = index % (OCTETS * SIZE // 2) + index // (OCTETS * SIZE // 2) * JUMP
    return first + index


@triton.jit
def multiply(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # as pairs of bytes
    factors_ptr: tl.tensor,  # or None
    expert: tl.tensor,
    first: tl.tensor,  # octet of the tile
    x_ptr: tl.tensor,
    rows: tl.tensor,  # [rows] where each starts
    is_live: tl.tensor,  # [rows]
    DEPTH: tl.constexpr,
    GAP: tl.constexpr,  # outputs from the tile's first half to its second, or 0
    MATRIX: tl.constexpr,  # (format, padded outputs, padded size, factors by output)
    OCTETS: tl.constexpr,  # 4 or 8
    WARPS: tl.constexpr,
) -> tl.tensor:
    """Returns the rows times a tile of one expert, [rows, octets, 8] in fp32."""
    FORMAT: tl.constexpr = MATRIX[0]
    OUTPUTS: tl.constexpr = MATRIX[1]
    SIZE: tl.constexpr = MATRIX[2]
    STEP: tl.constexpr = 512 // OCTETS  # of the depth, for each warp
    GROUP: tl.constexpr = 16 if FORMAT == NVFP4 else 32
    ROWS: tl.constexpr = rows.shape[0]
    PTX: tl.constexpr = x_ptr.dtype.element_ty == tl.bfloat16
    expert = expert.to(tl.int64)
    factors = tl.full([OCTETS, 8], 1, tl.float32)
    if MATRIX[3]:
        octet = _places(first, GAP // 8, OCTETS, 1)[:, None]
        j = tl.arange(0, 8)[None, :]
        place = octet // 8 * 64 + octet % 8 // 2 * 8 + octet % 2
        place += j // 4 * 32 + j % 4 * 2
        factors = tl.load(factors_ptr + expert * OUTPUTS + place).to(tl.float32)
    elif factors_ptr is not None:
        factors *= tl.load(factors_ptr + expert)

    warp = tl.arange(0, WARPS)[:, None, None]
    run = warp * (STEP // 16) + tl.arange(0, STEP // 16)[None, :, None]
    if FORMAT == FOR_FP8:
        word = _places(first // 8 * 512 + first % 8 * 16, GAP * 8, OCTETS, 16)
        word = run // 4 * (OUTPUTS * 8) + run % 4 * 128 + word[None, None, :]
    else:
        word = _places(first * 16, GAP * 2, OCTETS, 16)
        word = run * (OUTPUTS * 2) + word[None, None, :]
    group = warp * (STEP // GROUP) + tl.arange(0, STEP // GROUP)[None, :, None]
    pair = _places(first * 4, GAP // 2, OCTETS, 4)
    pair = group * (OUTPUTS // 2) + pair[None, None, :]
    # For FP8's order, rows cut into short pieces avoid conflicts in shared memory.
    PIECE: tl.constexpr = 16 if FORMAT == FOR_FP8 else STEP
    pieces = rows[None, :] + tl.arange(0, WARPS * STEP // PIECE)[:, None] * PIECE
    is_read = tl.ravel(is_live[None, :].broadcast_to(pieces.shape))[:, None]
    starts = tl.ravel(pieces) // 16 * 16  # Triton 3.6 would forget their alignment.
    x_ptrs = x_ptr + starts[:, None] + tl.arange(0, PIECE)
    words_ptr += expert * (SIZE // 8)
    scales_ptr += expert * (SIZE // GROUP // 2)

    total = tl.zeros([WARPS, OCTETS * 8, ROWS], tl.float32)
    for start in range(0, DEPTH, WARPS * STEP):
        words = tl.load(words_ptr + start * (OUTPUTS // 8) + word)
        pairs = tl.load(scales_ptr + start * (OUTPUTS // GROUP // 2) + pair)
        x = tl.load(x_ptrs + start, is_read, 0.0)
        x = x.reshape(WARPS, STEP // PIECE, ROWS, PIECE).permute(0, 2, 1, 3)
        values = _widen_for_fp8(words, PTX) if FORMAT == FOR_FP8 else _widen(words, PTX)
        values = values.reshape(WARPS, OCTETS * 8, STEP // GROUP, GROUP)
        values *= _widen_scales(pairs, FORMAT, PTX)
        values = _reorder(values, FORMAT)
        total = tl.dot(values, _reorder(x, FORMAT).permute(0, 2, 1), total)

    sums = tl.sum(total, 0).reshape(OCTETS // 2, 2, 8, ROWS).permute(3, 2, 0, 1)
    return sums.reshape(ROWS, OCTETS, 8) * RESCALE * factors[None, :, :]
