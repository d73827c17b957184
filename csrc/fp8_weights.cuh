// FP8 weights are read as a checkpoint has them, with a scale for each block of 128 by 128.
#pragma once

#include "tiles.cuh"

// Dequantizes four FP8 weights of output g, and four of output g + 8.
INLINE uint4 widen_fp8(uint32_t first, uint32_t second) {
  const auto widen = [](uint32_t word, uint32_t picks) {
    return times(pick_bytes(word, 0, picks) << 4 & 0x87F087F0, powers_of_two(88));
  };
  return {widen(first, 0x9180), widen(second, 0x9180), widen(first, 0xB3A2),
          widen(second, 0xB3A2)};
}

// A slab is a lane's part of 16 * TILES outputs by one block of depth, in registers.
template <int TILES> struct Slab {
  uint4 words[2][2 * TILES];  // by halves of the depth
  float scale;

  // `find(j, before)` is the address `before` bytes into this block of the jth output.
  template <class Find> INLINE void fetch(Find find, const float *its_scale) {
    UNROLLED for (int j = 0; j < 2 * TILES; j++)
      UNROLLED for (int half = 0; half < 2; half++)
        words[half][j] = read_once(find(j, threadIdx.x % 4 * 16) + half * 64);
    scale = *its_scale;
  }

  // `rows` gives the activations of a half and a group.
  template <int GROUPS, class Rows>
  INLINE void multiply(Rows rows, Sums<TILES, GROUPS> &sums) const {
    Sums<TILES, GROUPS> part;
    UNROLLED for (int half = 0; half < 2; half++) {
      Activations x[GROUPS];
      UNROLLED for (int group = 0; group < GROUPS; group++) x[group] = rows(half, group);
      UNROLLED for (int step = 0; step < 4; step++)
        UNROLLED for (int tile = 0; tile < TILES; tile++) {
          const uint4 *both = words[half] + 2 * tile;
          const uint4 w = widen_fp8(word_of(both[0], step), word_of(both[1], step));
          UNROLLED for (int group = 0; group < GROUPS; group++)
            multiply_add(part.of(group, tile), w, x[group].steps[step]);
        }
    }
    sums.add(part, [&](int) { return scale; });
  }
};

// Loads a lane's part of 64 activations of a row, in the order of a slab's weights.
INLINE Activations slab_rows(const uint16_t *first, bool exists) {
  Activations x;
  x.load<16>(first, exists);
  return x;
}
