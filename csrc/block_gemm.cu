// This kernel multiplies up to 16 bf16 rows by FP8 weights, scaled in blocks of 128 by 128.

#include "fp8_weights.cuh"

// kernels/burst/block_gemm.py has the same fields.
struct BlockGemm {
  const uint16_t *x;      // [rows, depth]
  const uint8_t *weight;  // [outputs, depth]
  const float *scales;    // [outputs / 128, depth / 128]
  uint16_t *out;          // [rows, outputs]
  int rows, outputs, depth, x_stride, scales_row_stride, scales_column_stride;
  int tiles, warps, ahead;
};

// A warp asks for AHEAD blocks of depth at once, the first before its inputs are ready.
template <int TILES, int GROUPS, int AHEAD, int REGISTERS = 128>
__global__ void __maxnreg__(REGISTERS) block_gemm_kernel(const BlockGemm job) {
  const int g = threadIdx.x % 32 / 4, first = blockIdx.y * 16 * TILES;
  const int blocks = job.depth / 128, warps = blockDim.x / 32;
  const float *scales = job.scales + first / 128 * job.scales_row_stride;
  const uint8_t *weights = job.weight + size_t(first) * job.depth;
  const int last = job.outputs - 1 - first;

  Slab<TILES> slabs[AHEAD];
  const auto fetch = [&](int place, int block) {
    if (block >= blocks) return;
    const auto find = [&](int j, unsigned before) {
      return weights + (min(g + 8 * j, last) * job.depth + block * 128 + before);
    };
    slabs[place].fetch(find, scales + block * job.scales_column_stride);
  };
  int block = threadIdx.x / 32;
  UNROLLED for (int place = 0; place < AHEAD; place++)
    fetch(place, block + place * warps);
  await_inputs();

  Sums<TILES, GROUPS> sums;
  while (block < blocks) {
    UNROLLED for (int place = 0; place < AHEAD; place++, block += warps) {
      if (block >= blocks) break;
      const auto rows = [&](int half, int group) {
        const int row = group * 8 + g, start = block * 128 + half * 64;
        return slab_rows(job.x + (row * job.x_stride + start), row < job.rows);
      };
      slabs[place].multiply(rows, sums);
      fetch(place, block + AHEAD * warps);
    }
  }

  sums.gather([&](int row, int j, float total) {
    const int output = first + g + 8 * j;
    if (row < job.rows && output < job.outputs)
      job.out[row * job.outputs + output] = to_bf16(total);
  });
}

template <int TILES, int GROUPS>
static const char *run(const BlockGemm &job, Stream stream) {
  const dim3 grid(1, (job.outputs - 1) / (16 * TILES) + 1);
  const size_t bytes = job.warps * Sums<TILES, GROUPS>::BYTES_A_WARP;
  auto kernel = job.ahead == 1 ? block_gemm_kernel<TILES, GROUPS, 1>
                               : block_gemm_kernel<TILES, GROUPS, TILES == 2 ? 1 : 4 / GROUPS>;
  // Two of the largest blocks must fit side by side.
  if (TILES == 1 && GROUPS == 2 && job.ahead == 1 && job.warps == MAX_WARPS)
    kernel = block_gemm_kernel<1, 2, 1, 64>;
  return launch(kernel, job, grid, job.warps, bytes, stream);
}

extern "C" const char *block_gemm(const BlockGemm &job, Stream stream) {
  if (job.tiles == 1) return (job.rows > 8 ? run<1, 2> : run<1, 1>)(job, stream);
  return (job.rows > 8 ? run<2, 2> : run<2, 1>)(job, stream);
}
