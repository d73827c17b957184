// Runs csrc/ on the CPU, by standing in for its file of this name. Each thread of a
// cluster is a coroutine, and a block runs until all of its threads are stuck.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#define INLINE inline
#define __global__
#define __launch_bounds__(threads)
#define __maxnreg__(registers)
#define __shared__ static
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define __ffs __builtin_ffs
#define __popc std::popcount
#define __uint_as_float(bits) std::bit_cast<float>(uint32_t(bits))

using std::min;
using Stream = void *;
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {
inline ucontext_t scheduler, *running;
inline bool progressed;

struct Barrier {
  unsigned waiting = 0, round = 0;

  void wait(unsigned threads) {
    const unsigned mine = round;
    progressed = true;
    if (++waiting == threads) waiting = 0, round++;
    while (round == mine) swapcontext(running, &scheduler);
  }
};

struct Offer {
  uint4 w;
  uint2 x;
};

struct Block {
  Barrier all, warps[32];
  Offer offers[32][2][32];
  std::vector<float> scratch;
};

inline Barrier cluster;
inline Block blocks[8];

// What each lane of this warp gives.
inline const Offer *exchange(Offer own) {
  Block &block = blocks[blockIdx.x];
  Barrier &barrier = block.warps[threadIdx.x / 32];
  Offer *offers = block.offers[threadIdx.x / 32][barrier.round % 2];
  offers[threadIdx.x % 32] = own;
  barrier.wait(32);
  return offers;
}

inline float half(uint32_t pair, int which) {
  return __uint_as_float(pair >> 16 * which << 16);
}

struct Thread {
  ucontext_t context;
  char stack[1 << 15];
  bool is_done;
};

inline bool run_cluster(const std::function<void()> &kernel) {
  static Thread threads[8 * 512], *current;
  static const std::function<void()> *body;
  unsigned left = gridDim.x * blockDim.x;
  body = &kernel;
  for (Thread *thread = threads; thread < threads + left; thread++) {
    getcontext(&thread->context);
    thread->context.uc_stack = {thread->stack, 0, sizeof thread->stack};
    thread->context.uc_link = &scheduler, thread->is_done = false;
    makecontext(&thread->context, [] { (*body)(), current->is_done = true; }, 0);
  }
  for (int idle = 0; left && idle < 2; idle++)
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) do {
        progressed = false;
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
          current = threads + blockIdx.x * blockDim.x + threadIdx.x;
          if (current->is_done) continue;
          swapcontext(&scheduler, running = &current->context);
          left -= current->is_done;
        }
        if (progressed) idle = 0;
      } while (progressed);
  return !left;
}
}  // namespace host

inline void __syncthreads() { host::blocks[blockIdx.x].all.wait(blockDim.x); }
inline void __syncwarp() { host::exchange({}); }
inline void sync_cluster() { host::cluster.wait(gridDim.x * blockDim.x); }
inline void await_inputs() {}
inline void close_copies() {}
template <int LATEST> void await_copies() {}
template <int BYTES> void start_copy(void *place, const void *source) {
  struct alignas(BYTES) Piece { char bytes[BYTES]; };
  *static_cast<Piece *>(place) = *static_cast<const Piece *>(source);
}
inline void start_copy_or_zeros(void *to, const void *from, bool exists) {
  static const uint4 zeros = {};
  start_copy<16>(to, exists ? from : &zeros);
}
inline float *scratch_of(int block) { return host::blocks[block].scratch.data(); }
inline float *scratch() { return scratch_of(blockIdx.x); }
inline uint4 read_once(const void *place) { return *static_cast<const uint4 *>(place); }

inline uint4 deal_words(const void *place) {
  const host::Offer *offers = host::exchange({read_once(place)});
  const auto word = [&](int n) {
    const uint4 row = offers[8 * n + threadIdx.x % 32 / 4].w;
    return std::array{row.x, row.y, row.z, row.w}[threadIdx.x % 4];
  };
  return {word(0), word(1), word(2), word(3)};
}

inline uint32_t __reduce_or_sync(uint32_t, uint32_t bits) {
  const host::Offer *offers = host::exchange({{bits}});
  for (int lane = 0; lane < 32; lane++) bits |= offers[lane].w.x;
  return bits;
}

inline uint32_t __ballot_sync(uint32_t lanes, bool vote) {
  return __reduce_or_sync(lanes, uint32_t(vote) << threadIdx.x % 32);
}

inline float __shfl_down_sync(uint32_t, float value, unsigned distance) {
  const host::Offer *offers = host::exchange({{std::bit_cast<uint32_t>(value)}});
  const unsigned source = threadIdx.x % 32 + distance;
  return source < 32 ? __uint_as_float(offers[source].w.x) : value;
}

inline uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t picked = 0;
  for (int place = 0; place < 4; place++, picks >>= 4) {
    const uint32_t byte = (picks & 4 ? high : low) >> picks % 4 * 8 & 255;
    picked |= (picks & 8 ? byte / 128 * 255 : byte) << 8 * place;
  }
  return picked;
}

inline uint32_t times(uint32_t pair, uint32_t factors) {
  return to_bf16(host::half(pair, 0) * host::half(factors, 0)) |
         uint32_t(to_bf16(host::half(pair, 1) * host::half(factors, 1))) << 16;
}

inline uint32_t half_twice(uint32_t pair, int half) {
  return (pair >> 16 * half & 0xFFFF) * 0x10001;
}

inline uint32_t upper_half(uint32_t word) { return half_twice(word, 1); }
inline uint32_t in_register(uint32_t value) { return value; }

inline void multiply_add(float *sums, uint4 w, uint2 x) {
  const host::Offer *offers = host::exchange({w, x});
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int n = 0; n < 4; n++)
    for (int k = 0; k < 8; k++) {
      const uint4 a = offers[4 * g + k / 2].w;
      const uint2 b = offers[4 * (2 * q + n % 2) + k / 2].x;
      sums[n] += host::half(n < 2 ? a.x : a.y, k % 2) * host::half(b.x, k % 2) +
                 host::half(n < 2 ? a.z : a.w, k % 2) * host::half(b.y, k % 2);
    }
}

template <class Job>
const char *launch(void (*kernel)(Job), const Job &job, dim3 grid, int warps,
                   size_t scratch_bytes, Stream) {
  if (scratch_bytes > 94 << 10) return "an RTX card has too little shared memory";
  gridDim = grid, blockDim = 32 * warps;
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
      for (auto &block : host::blocks) block.scratch.assign(scratch_bytes / 4, NAN);
      if (!host::run_cluster([&] { kernel(job); })) return "a barrier was never met";
    }
  return nullptr;
}
