// `check_card` fails if this build has no code for the card, or the driver is too old.

__global__ void nothing_kernel() {}

extern "C" const char *check_card() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, nothing_kernel);
  return error ? cudaGetErrorString(error) : nullptr;
}
