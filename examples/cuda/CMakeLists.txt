cmake_minimum_required(VERSION 3.24)
project(heedful_cuda_example LANGUAGES CXX CUDA)

find_package(heedful 0.1 REQUIRED)

add_executable(gated_output gated_output.cu)
target_link_libraries(gated_output PRIVATE heedful::experimental)
