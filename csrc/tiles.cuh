// All the GEMMs share these tiles. Weights are dequantized to bf16 in registers.
// The warps of a cluster share a tile's depth, and add their sums in a fixed order.
#pragma once

#include <hardware.cuh>

#define UNROLLED _Pragma("unroll")
// These kernels are so brief that fetching their code takes a good part of them.
#define ROLLED _Pragma("unroll 1")

constexpr int MAX_WARPS = 16, MAX_SPLITS = 8;
// Widened weights are this many times too small, which leaves room for their scales.
constexpr float SHORTFALL = 0x1p32f;

INLINE constexpr uint32_t powers_of_two(int exponent) {
  return (127 + exponent) * 0x00800080u;
}

INLINE uint32_t word_of(const uint4 &words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// This is a lane's part of 64 activations of one row, for four MMAs.
struct Activations {
  uint2 steps[4];

  // A lane has RUN neighbours at a time, as it has of the weights.
  template <int RUN> INLINE void load(const uint16_t *row, bool exists) {
    static_assert(RUN == 4 || RUN == 16, "Runs of two are dealt.");
    UNROLLED for (int step = 0; step < 4; step++) steps[step] = {0, 0};
    if (!exists) return;
    row += threadIdx.x % 4 * RUN;
    UNROLLED for (int step = 0; step < 4; step++) {
      if (RUN == 4) {
        steps[step] = *reinterpret_cast<const uint2 *>(row + 16 * step);
      } else if (step % 2 == 0) {
        const uint4 pairs = *reinterpret_cast<const uint4 *>(row + 4 * step);
        steps[step] = {pairs.x, pairs.y}, steps[step + 1] = {pairs.z, pairs.w};
      }
    }
  }

  // Loads two neighbours at a time from shared memory. Lane 8n + g gives row g.
  INLINE void deal(const uint16_t *row) {
    UNROLLED for (int step = 0; step < 4; step += 2) {
      const uint4 pairs = deal_words(row + 16 * step + threadIdx.x % 32 / 8 * 8);
      steps[step] = {pairs.x, pairs.y}, steps[step + 1] = {pairs.z, pairs.w};
    }
  }
};

// These are a lane's accumulators of 16 * TILES outputs, for 8 * GROUPS rows.
template <int TILES, int GROUPS> struct Sums {
  static constexpr int COUNT = GROUPS * TILES * 4;
  static constexpr size_t BYTES_A_WARP = COUNT * 32 * sizeof(float);
  float values[COUNT] = {};

  INLINE float *of(int group, int tile) { return values + (group * TILES + tile) * 4; }

  // `factor` is given j, for the lane's output g + 8j.
  template <class Factor> INLINE void add(const Sums &part, Factor factor) {
    UNROLLED for (int n = 0; n < COUNT; n++)
      values[n] += part.values[n] * factor(n / 2 % (2 * TILES));
  }

  // Whole warps call `store(row, j, total)`, and each total comes to one of them.
  template <class Store> INLINE void gather(Store store) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const auto finish = [&](int n, float total) {
      const int row = n / (4 * TILES) * 8 + lane % 4 * 2 + n % 2;
      store(row, n / 2 % (2 * TILES), total * SHORTFALL);
    };
    float *own = scratch() + lane;
    UNROLLED for (int n = 0; n < COUNT; n++) own[(warp * COUNT + n) * 32] = values[n];
    __syncthreads();
    ROLLED for (int n = warp; n < COUNT; n += warps) {
      float total = 0;
      UNROLLED for (int other = 0; other < MAX_WARPS; other++)
        if (other < warps) total += own[(other * COUNT + n) * 32];
      if (gridDim.x == 1) finish(n, total);
      else own[n * 32] = total;
    }
    if (gridDim.x == 1) return;
    sync_cluster();
    ROLLED for (int n = blockIdx.x * warps + warp; n < COUNT; n += gridDim.x * warps) {
      float total = 0;
      UNROLLED for (unsigned block = 0; block < MAX_SPLITS; block++)
        if (block < gridDim.x) total += scratch_of(block)[n * 32 + lane];
      finish(n, total);
    }
    sync_cluster();  // No block may leave while another reads its memory.
  }
};
