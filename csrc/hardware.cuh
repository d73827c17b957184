// This file wraps every instruction that plain C++ lacks, so that tests can replace it.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>

#include <cstdint>

#define INLINE __device__ __forceinline__

using Stream = cudaStream_t;

INLINE uint16_t to_bf16(float value) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

// Weights are read once, so they leave the L1 cache to the activations.
INLINE uint4 read_once(const void *address) {
  uint4 w;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "l"(address));
  return w;
}

// Starts a copy to shared memory. Those before a `close_copies` are one batch.
template <int BYTES> INLINE void start_copy(void *place, const void *source) {
  const auto to = uint32_t(__cvta_generic_to_shared(place));
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(source));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(source),
                 "n"(BYTES));
}

// Starts a copy of 16 bytes. Unless the source `exists`, it writes zeros and reads nothing.
INLINE void start_copy_or_zeros(void *place, const void *source, bool exists) {
  const auto to = uint32_t(__cvta_generic_to_shared(place));
  asm volatile("{.reg .pred absent; setp.eq.u32 absent, %2, 0;"
               "cp.async.cg.shared.global [%0], [%1], 16, absent;}" ::"r"(to),
               "l"(source), "r"(uint32_t(exists)));
}

// Lane 8n + g points to 16 bytes of shared memory. Their word q is lane 4g + q's word n.
INLINE uint4 deal_words(const void *place) {
  uint4 w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "r"(uint32_t(__cvta_generic_to_shared(place)))
               : "memory");
  return w;
}

INLINE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the LATEST batches of this thread are unfinished.
template <int LATEST> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// Each nibble of `picks` names a byte. With its top bit, it spreads that byte's sign.
INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(picks));
  return picked;
}

// A *pair* is two bf16 numbers in a word.
INLINE uint32_t times(uint32_t pair, uint32_t factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

INLINE uint32_t half_twice(uint32_t pair, int half) {
  const auto both = reinterpret_cast<const __nv_bfloat162 &>(pair);
  const auto twice = half ? __high2bfloat162(both) : __low2bfloat162(both);
  return reinterpret_cast<const uint32_t &>(twice);
}

// Copies the upper half to both, unless it is an fp16 NaN. A shift needs a busier unit.
INLINE uint32_t upper_half(uint32_t word) {
  asm("{.reg .b16 low, high; .reg .b32 both; mov.b32 {low, high}, %0;"
      "mov.b32 both, {high, high}; mul.rn.f16x2 %0, both, %1;}"
      : "+r"(word)
      : "r"(0x3C003C00));
  return word;
}

// Keeps a constant in a register. The compiler would otherwise rebuild it at each use.
INLINE uint32_t in_register(uint32_t value) { return value + threadIdx.y; }

// An MMA is 16 outputs by 16 deep by 8 rows. Lane 4g + q gives two pairs each of outputs
// g and g + 8, interleaved, and two of row g. It gets those outputs of rows 2q, 2q + 1.
INLINE void multiply_add(float *sums, uint4 w, uint2 x) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(x.x), "r"(x.y));
}

// A kernel starts while the one before it ends. Until this, it may read only weights.
INLINE void await_inputs() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

INLINE float *scratch() {
  extern __shared__ __align__(16) float memory[];
  return memory;
}

// The blocks of a grid's x side are one cluster, and can read each other's scratch.
INLINE void sync_cluster() { cooperative_groups::this_cluster().sync(); }

INLINE const float *scratch_of(int block) {
  return cooperative_groups::this_cluster().map_shared_rank(scratch(), block);
}

// Returns null on success, and else an error message.
template <class Job>
const char *launch(void (*kernel)(Job), const Job &job, dim3 grid, int warps,
                   size_t scratch_bytes, Stream stream) {
  cudaLaunchAttribute options[2] = {};
  options[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].id = cudaLaunchAttributeClusterDimension;
  options[1].val.clusterDim = {grid.x, 1, 1};
  const cudaLaunchConfig_t config = {grid,   dim3(32 * warps), scratch_bytes,
                                     stream, options,          grid.x > 1 ? 2u : 1u};
  // The limit is only ever raised, since a captured graph may need more than this call.
  cudaFuncAttributes limits = {};
  cudaFuncGetAttributes(&limits, kernel);
  if (scratch_bytes > limits.maxDynamicSharedSizeBytes)
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         scratch_bytes);
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, job);
  return error ? cudaGetErrorString(error) : nullptr;
}
