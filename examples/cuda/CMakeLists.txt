cmake_minimum_required(VERSION 3.24)
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "GPU architectures; nvcc 12's default is too old for the kernel")
endif()
project(heedful_cuda_example LANGUAGES CXX CUDA)

find_package(heedful 0.1 REQUIRED)

add_executable(gated_output gated_output.cu)
target_link_libraries(gated_output PRIVATE heedful::experimental)
