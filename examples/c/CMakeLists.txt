cmake_minimum_required(VERSION 3.24)
project(heedful_c_example LANGUAGES C)

find_package(heedful 0.1 REQUIRED)
find_package(CUDAToolkit QUIET)

add_executable(serving_step serving_step.c device.c)
set_target_properties(serving_step PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(serving_step PRIVATE heedful::heedful m)
if(CUDAToolkit_FOUND)
  target_compile_definitions(serving_step PRIVATE WITH_CUDA)
  target_link_libraries(serving_step PRIVATE CUDA::cudart_static)
endif()
