// Whether this build can run here: it needs code for the card, and a new enough driver.

__global__ void nothing_kernel() {}

extern "C" const char *check_card() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, nothing_kernel);
  return error ? cudaGetErrorString(error) : nullptr;
}
