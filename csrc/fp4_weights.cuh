// A *chunk* is 64 outputs by 64 of depth. `Chunk` is a lane's part of one, in FP4.
// kernels/burst/moe/layout.py describes the layouts, and says what an octet is.
#pragma once

#include "routes.cuh"

// A source points to a lane's part of an expert's first chunk.
struct Source {
  const uint8_t *words, *scales;
};

template <Format FORMAT> struct Chunk {
  static constexpr int RUN = FORMAT == MXFP4_FOR_FP8 ? 4 : 2;
  static constexpr int SCALES = FORMAT == NVFP4 ? 4 : 2;
  uint4 words[4];
  uint4 scales[SCALES];  // a pair for each tile

  struct Stored {
    uint4 words[4][32];
    uint4 scales[4][8];  // Their bytes arrive in the first half.
  };

  static INLINE Source find(const Projection &matrix, int expert, unsigned octet) {
    const unsigned q = threadIdx.x % 4;
    const unsigned own = FORMAT == MXFP4_FOR_FP8 ? octet / 8 * 32 + octet % 8 : octet;
    return {matrix.words + matrix.start(expert, 2) + (own * 64 + q * 16),
            matrix.scales + matrix.start(expert, 64 / SCALES) +
                (octet * 8 + q % SCALES * matrix.outputs)};
  }

  static INLINE void fetch(Stored &to, const Projection &matrix, Source from,
                           unsigned chunk) {
    const unsigned lane = threadIdx.x % 32, before = chunk * matrix.outputs;
    const unsigned stride = FORMAT == MXFP4_FOR_FP8 ? 512 : 8 * matrix.outputs;
    const uint8_t *own = from.words + before * 32;
    UNROLLED for (int n = 0; n < 4; n++, own += stride)
      start_copy<16>(&to.words[n][lane], own);
    if (lane % 4 < SCALES)
      start_copy<8>(&to.scales[lane % 4][lane / 4], from.scales + before * SCALES);
  }

  // Whole warps call this.
  INLINE Chunk(Stored &from) {
    const int lane = threadIdx.x % 32, g = lane / 4;
    const auto widened = [](const uint4 &bytes) {
      return uint4{widen_scales(bytes.x, 0), widen_scales(bytes.x, 1),
                   widen_scales(bytes.y, 0), widen_scales(bytes.y, 1)};
    };
    // Four lanes need the same scales. With this many, it pays to share the work.
    constexpr bool IS_SHARED = SCALES == 4;
    if (IS_SHARED) from.scales[lane % 4][g] = widened(from.scales[lane % 4][g]);
    UNROLLED for (int n = 0; n < 4; n++) words[n] = from.words[n][lane];
    if (IS_SHARED) __syncwarp();
    UNROLLED for (int n = 0; n < SCALES; n++)
      scales[n] = IS_SHARED ? from.scales[n][g] : widened(from.scales[n][g]);
  }

  // Returns the scales of a tile's two outputs, enlarged to offset the tiny weights below.
  static INLINE uint32_t widen_scales(uint32_t bytes, int half) {
    const uint32_t pair = pick_bytes(bytes, 0, half ? 0x4342 : 0x4140);
    if (FORMAT == MXFP4_FOR_FP8) return pair * in_register(128) + powers_of_two(96);
    if (FORMAT == MXFP4) return times(pair << 7, powers_of_two(94));
    return times(times(pair << 4, powers_of_two(120)), powers_of_two(94));
  }

  // Returns a nibble of each half, times 2**-126. One copy gives the sign, one the rest.
  static INLINE uint32_t spread(uint32_t word, int shift) {
    return (word & 0x000F000F << shift) * (0x1040 >> shift) & 0x81C081C0;
  }

  // Returns four weights, times 2**-128. A bf16's lowest byte counts steps of 2**-133.
  static INLINE uint2 look_up(uint32_t word, int half) {
    const uint32_t picks = half ? upper_half(word & 0x77777777) : word & 0x77777777;
    const uint32_t sizes = pick_bytes(in_register(0x30201000), 0xC0806040, picks);
    const uint32_t signs = (half ? word : word << 4) & 0x80808080;
    return {pick_bytes(sizes, signs, 0x5140), pick_bytes(sizes, signs, 0x7362)};
  }

  INLINE uint4 widen(int step, int tile) const {
    uint2 first, second;
    if (FORMAT == MXFP4_FOR_FP8) {
      first = look_up(word_of(words[tile], step / 2 * 2), step % 2);
      second = look_up(word_of(words[tile], step / 2 * 2 + 1), step % 2);
    } else {
      const uint32_t word = word_of(words[step], tile);
      first = {spread(word, 0), spread(word, 4)};
      second = {spread(word >> 8, 0), spread(word >> 8, 4)};
    }
    const uint32_t both = word_of(scales[step * SCALES / 4], tile);
    const uint32_t low = half_twice(both, 0), high = half_twice(both, 1);
    return {times(first.x, low), times(second.x, high), times(first.y, low),
            times(second.y, high)};
  }
};
