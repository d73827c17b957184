// Experts of every format share this routing. They take up to 16 bf16 rows in two launches.
// A *route* is one choice of one token, and the first route to an expert works for every
// token that chose it.
#pragma once

#include "tiles.cuh"

constexpr int MAX_ROUTES = 256;

enum Format { MXFP4, NVFP4, MXFP4_FOR_FP8, FP8_BLOCKS };

// kernels/burst/moe/cuda.py has the same fields.
struct Projection {
  const uint8_t *words, *scales;
  const float *expert_factors;     // [experts], or null
  const uint16_t *output_factors;  // [experts, outputs], or null
  int outputs, depth;              // with their padding
  int warps, splits;               // of a block, and blocks of a cluster

  // Returns an expert's byte offset in an array that has one byte for so many `weights`.
  INLINE size_t start(unsigned expert, unsigned weights) const {
    return size_t(expert) * (unsigned(outputs * depth) / weights);
  }

  INLINE float expert_factor(int expert) const {
    return expert_factors ? expert_factors[expert] : 1;
  }

  INLINE float output_factor(int expert, int octet, int j) const {
    if (!output_factors) return 1;
    const int place = octet / 8 * 64 + octet % 8 / 2 * 8 + octet % 2;
    const uint16_t *own = output_factors + expert * outputs + place;
    return __uint_as_float(own[j / 4 * 32 + j % 4 * 2] << 16);
  }
};

// kernels/burst/moe/cuda.py has the same fields.
struct Experts {
  const uint16_t *x;    // [tokens, hidden]
  const int *ids;       // [tokens, top], each `id_words` long
  const float *topk_weights;  // [tokens, top] the router's top-k weights
  uint16_t *gated;      // scratch [routes, tokens, width], times the router's weights
  uint16_t *out;        // [tokens, hidden]
  Projection gate_up, down;
  int format, experts, tokens, top, id_words, hidden, width;
  float limit;

  INLINE int expert(int route) const {
    const int id = ids[route * id_words];
    return id >= 0 && id < experts ? id : -1;
  }

  INLINE float share(int token, int of_expert) const {
    uint32_t matches = 0;
    for (int choice = 0; choice < top; choice++)
      matches |= (expert(token * top + choice) == of_expert) << choice;
    float total = 0;
    for (; matches; matches &= matches - 1)
      total += topk_weights[token * top + __ffs(matches) - 1];
    return total;
  }

  INLINE float activate(float gate, float partner) const {
    // Unlike fminf, these keep a NaN.
    const float opening = gate > limit ? limit : gate;
    const float value = fabsf(partner) > limit ? copysignf(limit, partner) : partner;
    return __fdividef(opening, 1 + __expf(-opening)) * value;
  }
};

struct Visit {
  int expert, route;
  uint32_t tokens;  // a bit for each that chose the expert
};

// Whole warps call this. The visit has no tokens unless `route` is its expert's first.
INLINE Visit visit_of(const Experts &job, int route) {
  const int expert = job.expert(route);
  uint32_t tokens = 0, is_late = expert < 0;
  ROLLED for (int other = threadIdx.x % 32; other < job.tokens * job.top; other += 32)
    if (job.expert(other) == expert)
      tokens |= 1 << other / job.top, is_late |= other < route;
  const uint32_t all = __reduce_or_sync(~0u, tokens | is_late << 31);
  return {expert, route, all >> 31 ? 0 : all};
}

// Whole blocks call this. It fills `visits`, in shared memory, and returns their count.
// The routing is final for the second kernel: the first awaited it before letting it start.
INLINE int list_visits(const Experts &job, Visit *visits) {
  __shared__ int count, chosen[MAX_ROUTES];
  const int routes = job.tokens * job.top, lane = threadIdx.x % 32;
  ROLLED for (int route = threadIdx.x; route < routes; route += blockDim.x)
    chosen[route] = job.expert(route);
  __syncthreads();
  ROLLED for (int route = threadIdx.x; route < routes; route += blockDim.x) {
    const int expert = chosen[route];
    uint32_t tokens = 0, is_late = expert < 0;
    ROLLED for (int token = 0, other = 0; token < job.tokens; token++)
      for (int choice = 0; choice < job.top; choice++, other++)
        if (chosen[other] == expert) tokens |= 1 << token, is_late |= other < route;
    visits[route] = {expert, route, is_late ? 0 : tokens};
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    int kept = 0;
    ROLLED for (int route = lane; route - lane < routes; route += 32) {
      const Visit visit = route < routes ? visits[route] : Visit{};
      const uint32_t keepers = __ballot_sync(~0u, visit.tokens);
      __syncwarp();
      if (visit.tokens) visits[kept + __popc(keepers & ((1u << lane) - 1))] = visit;
      kept += __popc(keepers);
    }
    if (lane == 0) count = kept;
  }
  __syncthreads();
  return count;
}
