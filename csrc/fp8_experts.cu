// Routed experts in FP8 blocks are memory bound, so their tiles are narrow: that spreads
// the reading evenly over the card, however many experts were chosen.

#include "fp8_weights.cuh"
#include "routes.cuh"

// The lane's outputs are `output` and `output + gap`, in one block of scales.
INLINE void fetch(Slab<1> &slab, const Projection &matrix, int expert, unsigned output,
                  unsigned gap, unsigned block) {
  const unsigned row = expert * matrix.outputs + output, depth = matrix.depth;
  const uint8_t *first = matrix.words + size_t(row) * depth + block * 128;
  const auto *scales = reinterpret_cast<const float *>(matrix.scales);
  slab.fetch([&](int j, unsigned before) { return first + j * gap * depth + before; },
             scales + (row / 128 * (depth / 128) + block));
}

// Half a warp has eight gate outputs, and half their up outputs. A warp has one
// slab in flight: more blocks at once did better than more registers for each.
template <int GROUPS>
__global__ void __maxnreg__(GROUPS == 1 ? 48 : 64) fp8_gate_up_kernel(const Experts job) {
  await_inputs();
  const Visit visit = visit_of(job, blockIdx.z);
  if (!visit.tokens) return;
  const int g = threadIdx.x % 32 / 4, gate = blockIdx.y * 8 + g % 4;
  const int blocks = job.hidden / 128, warps = blockDim.x / 32;

  Slab<1> slab;
  const auto fetch_weights = [&](int block) {
    if (block < blocks)
      fetch(slab, job.gate_up, visit.expert, gate + g / 4 * job.width, 4, block);
  };
  int block = threadIdx.x / 32;
  fetch_weights(block);
  __shared__ float topk_weights[16];
  if (threadIdx.x < job.tokens) topk_weights[threadIdx.x] = job.share(threadIdx.x, visit.expert);

  Sums<1, GROUPS> sums;
  ROLLED for (; block < blocks; fetch_weights(block += warps)) {
    const auto rows = [&](int half, int group) {
      const int token = group * 8 + g, start = block * 128 + half * 64;
      return slab_rows(job.x + (token * job.hidden + start), visit.tokens >> token & 1);
    };
    slab.multiply(rows, sums);
  }
  sums.gather([&](int token, int j, float total) {
    const float partner = __shfl_down_sync(~0u, total, 16);
    if (g < 4 && visit.tokens >> token & 1)
      job.gated[(visit.route * job.tokens + token) * job.width + gate + 4 * j] =
          to_bf16(job.activate(total, partner) * topk_weights[token]);
  });
}

// A cluster has 16 outputs of every expert, so its sums are the result. An *item* is one
// block of depth of one visit. Its rows are in no L1 cache, so they too are fetched ahead.
template <int GROUPS, int AHEAD = 4 - GROUPS>
__global__ void __launch_bounds__(512) fp8_down_kernel(const Experts job) {
  __shared__ Visit visits[MAX_ROUTES];
  const unsigned blocks = job.width / 128, items = list_visits(job, visits) * blocks;
  const unsigned g = threadIdx.x % 32 / 4, output = blockIdx.y * 16 + g;
  const unsigned warps = blockDim.x / 32, step = gridDim.x * warps;

  Slab<1> slabs[AHEAD];
  Activations x[AHEAD][2][GROUPS];
  const auto fetch_weights = [&](int place, unsigned item) {
    if (item < items)
      fetch(slabs[place], job.down, visits[item / blocks].expert, output, 8, item % blocks);
  };
  const auto fetch_rows = [&](int place, unsigned item) {
    if (item >= items) return;
    const Visit visit = visits[item / blocks];
    UNROLLED for (int group = 0; group < GROUPS; group++) {
      const unsigned token = group * 8 + g, row = visit.route * job.tokens + token;
      const uint16_t *first = job.gated + (row * job.width + item % blocks * 128);
      UNROLLED for (int half = 0; half < 2; half++)
        x[place][half][group] = slab_rows(first + half * 64, visit.tokens >> token & 1);
    }
  };
  unsigned item = blockIdx.x * warps + threadIdx.x / 32;
  UNROLLED for (int place = 0; place < AHEAD; place++)
    fetch_weights(place, item + place * step);
  await_inputs();
  UNROLLED for (int place = 0; place < AHEAD; place++)
    fetch_rows(place, item + place * step);

  Sums<1, GROUPS> sums;
  while (item < items) {
    UNROLLED for (int place = 0; place < AHEAD; place++, item += step) {
      if (item >= items) break;
      const auto rows = [&](int half, int group) { return x[place][half][group]; };
      slabs[place].multiply(rows, sums);
      fetch_weights(place, item + AHEAD * step), fetch_rows(place, item + AHEAD * step);
    }
  }
  sums.gather([&](int token, int j, float total) {
    if (token < job.tokens) job.out[token * job.hidden + output + 8 * j] = to_bf16(total);
  });
}

template <int GROUPS> static const char *run(const Experts &job, Stream stream) {
  constexpr size_t BYTES = Sums<1, GROUPS>::BYTES_A_WARP;
  const Projection &first = job.gate_up, &second = job.down;
  const dim3 grid(1, job.width / 8, job.tokens * job.top);
  if (auto error = launch(fp8_gate_up_kernel<GROUPS>, job, grid, first.warps,
                          first.warps * BYTES, stream))
    return error;
  return launch(fp8_down_kernel<GROUPS>, job, dim3(second.splits, job.hidden / 16),
                second.warps, second.warps * BYTES, stream);
}

const char *fp8_experts(const Experts &job, Stream stream) {
  return job.tokens > 8 ? run<2>(job, stream) : run<1>(job, stream);
}
