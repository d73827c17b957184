// These kernels run routed experts in FP4. They are bound by dequantizing the weights.

#include "fp4_weights.cuh"

// A warp has this many chunks in flight. More of them gained nothing on an H200.
constexpr int AHEAD = 2;

// A stage holds one chunk of weights in shared memory, with the activations for it.
template <Format FORMAT, int GROUPS> struct Stage {
  static constexpr int RUN = Chunk<FORMAT>::RUN;
  typename Chunk<FORMAT>::Stored weights;
  uint16_t rows[8 * GROUPS][72];  // The padding spreads them over the banks.

  INLINE void fetch_rows(const uint16_t *first, unsigned stride, uint32_t tokens) {
    const unsigned place = threadIdx.x % 8 * 8;
    UNROLLED for (int n = 0; n < 2 * GROUPS; n++) {
      const unsigned token = 4 * n + threadIdx.x % 32 / 8;
      start_copy_or_zeros(rows[token] + place, first + (token * stride + place),
                          tokens >> token & 1);
    }
  }

  INLINE void multiply(const Chunk<FORMAT> &chunk, Sums<4, GROUPS> &sums) const {
    const int lane = threadIdx.x % 32;
    Activations x[GROUPS];
    UNROLLED for (int group = 0; group < GROUPS; group++)
      if constexpr (RUN == 2)
        x[group].deal(rows[group * 8 + lane % 8]);
      else
        x[group].template load<RUN>(rows[group * 8 + lane / 4], true);
    UNROLLED for (int step = 0; step < 4; step++)
      UNROLLED for (int tile = 0; tile < 4; tile++) {
        const uint4 w = chunk.widen(step, tile);
        UNROLLED for (int group = 0; group < GROUPS; group++)
          multiply_add(sums.of(group, tile), w, x[group].steps[step]);
      }
  }
};

// Returns this warp's partial sums over `count` visits. Each warp has its own stages.
template <Format FORMAT, int GROUPS, bool IS_DOWN, class Chore>
INLINE Sums<4, GROUPS> visit_all(const Experts &job, const Visit *visits, int count,
                                 int octet, Chore while_waiting) {
  const Projection &matrix = IS_DOWN ? job.down : job.gate_up;
  const unsigned depth = IS_DOWN ? job.width : job.hidden, chunks = depth / 64;
  const unsigned warp = threadIdx.x / 32, warps = blockDim.x / 32;
  auto *stages = reinterpret_cast<Stage<FORMAT, GROUPS> *>(scratch()) + warp * AHEAD;
  const unsigned share = blockIdx.x * warps + warp, total_warps = gridDim.x * warps;
  const unsigned first = count * chunks * share / total_warps;
  const int items = count * chunks * (share + 1) / total_warps - first;

  struct Cursor {
    const Visit *visit;
    unsigned chunk;
  } read = {visits + (IS_DOWN ? first / chunks : 0), IS_DOWN ? first % chunks : first};
  Cursor next = read;
  const auto advance = [&](Cursor &at) {
    if (++at.chunk == chunks && IS_DOWN) at = {at.visit + 1, 0};
  };
  const auto fetch_weights = [&](int stage, Cursor at) {
    const Source source = Chunk<FORMAT>::find(matrix, at.visit->expert, octet);
    Chunk<FORMAT>::fetch(stages[stage].weights, matrix, source, at.chunk);
  };
  const auto fetch_rows = [&](int stage, Cursor at) {
    const unsigned before = IS_DOWN ? at.visit->route * job.tokens * depth : 0;
    const uint16_t *all = IS_DOWN ? job.gated : job.x;
    stages[stage].fetch_rows(all + (before + at.chunk * 64), depth, at.visit->tokens);
  };
  ROLLED for (int stage = 0; stage < AHEAD; stage++, advance(next)) {
    if (stage < items) fetch_weights(stage, next);
    if (IS_DOWN) continue;
    if (stage < items) fetch_rows(stage, next);
    close_copies();
  }
  while_waiting();
  if (IS_DOWN) {
    next = read;
    ROLLED for (int stage = 0; stage < AHEAD; stage++, advance(next)) {
      if (stage < items) fetch_rows(stage, next);
      close_copies();
    }
  }

  Sums<4, GROUPS> sums;
  ROLLED for (int item = 0; item < items; item++, advance(read), advance(next)) {
    const int stage = unsigned(item) % AHEAD;
    await_copies<AHEAD - 1>();
    __syncwarp();
    const Chunk<FORMAT> chunk(stages[stage].weights);
    if (IS_DOWN && FORMAT == MXFP4_FOR_FP8 && matrix.output_factors) {
      Sums<4, GROUPS> part;
      float factors[8];
      UNROLLED for (int j = 0; j < 8; j++)
        factors[j] = matrix.output_factor(read.visit->expert, octet, j);
      stages[stage].multiply(chunk, part);
      sums.add(part, [&](int j) { return factors[j]; });
    } else {
      stages[stage].multiply(chunk, sums);
    }
    __syncwarp();
    if (item + AHEAD < items) fetch_weights(stage, next), fetch_rows(stage, next);
    close_copies();
  }
  __syncthreads();  // The sums will overwrite the stages.
  return sums;
}

// A thread gets this many registers. With fewer it spills, and with more occupancy falls.
constexpr int registers(Format format, int groups) {
  return groups > 1 ? 128 : format == MXFP4_FOR_FP8 ? 80 : 96;
}

// Half a warp has four octets of the gate projection, and half those of the up projection.
template <Format FORMAT, int GROUPS>
__global__ void __maxnreg__(registers(FORMAT, GROUPS)) gate_up_kernel(const Experts job) {
  await_inputs();
  const Visit visit = visit_of(job, blockIdx.z);
  if (!visit.tokens) return;
  const int g = threadIdx.x % 32 / 4, gate = blockIdx.y * 4 + g % 4;
  const int octet = gate + g / 4 * (job.width / 8);

  __shared__ float topk_weights[16], factors[8][8];
  const auto note_factors = [&] {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (warp == 0) {
      const float whole = job.gate_up.expert_factor(visit.expert);
      UNROLLED for (int n = 0; n < 2; n++) {
        const int j = lane % 4 * 2 + n;
        factors[g][j] = whole * job.gate_up.output_factor(visit.expert, octet, j);
      }
    }
    if (warp == blockDim.x / 32 - 1 && lane < job.tokens) {
      const float whole = job.down.expert_factor(visit.expert);
      topk_weights[lane] = job.share(lane, visit.expert) * whole;
    }
  };
  auto sums = visit_all<FORMAT, GROUPS, false>(job, &visit, 1, octet, note_factors);
  sums.gather([&](int token, int j, float total) {
    total *= factors[g][j];
    const float partner = __shfl_down_sync(~0u, total, 16);
    if (g >= 4 || !(visit.tokens >> token & 1)) return;
    const float active = job.activate(total, partner);
    const int output = gate / 8 * 64 + gate % 8 + 8 * j;
    job.gated[(visit.route * job.tokens + token) * job.width + output] =
        to_bf16(active * topk_weights[token]);
  });
}

// A cluster has 64 outputs of every expert, so its sums are the result.
template <Format FORMAT, int GROUPS>
__global__ void __launch_bounds__(512) down_kernel(const Experts job) {
  __shared__ Visit visits[MAX_ROUTES];
  const int count = list_visits(job, visits);
  const int g = threadIdx.x % 32 / 4, octet = blockIdx.y * 8 + g;
  visit_all<FORMAT, GROUPS, true>(job, visits, count, octet, [] { await_inputs(); })
      .gather([&](int token, int j, float total) {
        if (token < job.tokens)
          job.out[token * job.hidden + blockIdx.y * 64 + g + 8 * j] = to_bf16(total);
      });
}

template <Format FORMAT, int GROUPS>
static const char *run(const Experts &job, Stream stream) {
  constexpr size_t BYTES = sizeof(Stage<FORMAT, GROUPS>);
  static_assert(AHEAD * BYTES >= Sums<4, GROUPS>::BYTES_A_WARP);
  // Blocks start wherever there is room first. Two large ones must not fit side by side.
  static_assert(MAX_WARPS * AHEAD * BYTES > 114 << 10);
  const Projection &first = job.gate_up, &second = job.down;
  const dim3 grid(first.splits, job.width / 32, job.tokens * job.top);
  if (auto error = launch(gate_up_kernel<FORMAT, GROUPS>, job, grid, first.warps,
                          first.warps * AHEAD * BYTES, stream))
    return error;
  return launch(down_kernel<FORMAT, GROUPS>, job, dim3(second.splits, job.hidden / 64),
                second.warps, second.warps * AHEAD * BYTES, stream);
}

template <Format FORMAT> static const char *run(const Experts &job, Stream stream) {
  return job.tokens > 8 ? run<FORMAT, 2>(job, stream) : run<FORMAT, 1>(job, stream);
}

const char *fp8_experts(const Experts &job, Stream stream);

extern "C" const char *experts(const Experts &job, Stream stream) {
  switch (job.format) {
    case MXFP4: return run<MXFP4>(job, stream);
    case NVFP4: return run<NVFP4>(job, stream);
    case MXFP4_FOR_FP8: return run<MXFP4_FOR_FP8>(job, stream);
    default: return fp8_experts(job, stream);
  }
}
