# The CUDA kernels, as a plain C library that depends on neither Python nor PyTorch.
cmake_minimum_required(VERSION 3.18)
project(vllm_burst LANGUAGES CUDA)

add_library(burst MODULE csrc/block_gemm.cu csrc/card.cu csrc/experts.cu
                         csrc/fp8_experts.cu)
target_include_directories(burst PRIVATE csrc)
target_compile_options(burst PRIVATE --threads=0)
set_target_properties(burst PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES 90-real)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  set_property(TARGET burst APPEND PROPERTY CUDA_ARCHITECTURES 100-real 120-real)
endif()
