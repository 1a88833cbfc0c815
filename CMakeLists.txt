cmake_minimum_required(VERSION 3.24)

file(STRINGS include/heedful/heedful.h version_lines REGEX "^#define HEEDFUL_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." version)
project(heedful VERSION ${version} DESCRIPTION "Exact attention for inference" LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "heedful needs g++ 11 or later, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name a newer one in the environment variable CXX.")
endif()

set(HEEDFUL_CUDA AUTO CACHE STRING "Build the GPU back ends: AUTO (where nvcc is found), ON or OFF")
set_property(CACHE HEEDFUL_CUDA PROPERTY STRINGS AUTO ON OFF)
set(HEEDFUL_GPU_FAMILIES "" CACHE STRING "GPU families to build, or `all`; by default those of any GPUs present")
set(HEEDFUL_SM80_CODE "" CACHE STRING "Assemble the sm80 or sm75 family for this one compute capability, such as 90")
option(HEEDFUL_KERNEL_SAMPLE "Compile one instance of each GPU kernel body and tile, to check them; not for use" OFF)
set(HEEDFUL_SIMULATOR OFF CACHE STRING "Also link the library to the PTX simulator: OFF, ON, or PTX to skip ptxas")
option(HEEDFUL_PYTHON "Build the Python package" OFF)
option(HEEDFUL_OWN_RUNTIMES "Link the C++ runtime statically, and install the OpenMP runtime beside the library" OFF)
option(HEEDFUL_TESTS "Build the C and C++ tests" OFF)
set(HEEDFUL_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_program(HEEDFUL_CCACHE ccache)
foreach(language CXX CUDA)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
  if(HEEDFUL_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${HEEDFUL_CCACHE})
  endif()
endforeach()

if(HEEDFUL_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${HEEDFUL_SANITIZE};-fno-sanitize-recover=all;-g1>")
  add_link_options(-fsanitize=${HEEDFUL_SANITIZE})
endif()

if(HEEDFUL_OWN_RUNTIMES)
  add_link_options(-static-libstdc++ LINKER:--exclude-libs=ALL)
endif()

add_library(heedful_internal INTERFACE)
target_include_directories(heedful_internal INTERFACE include src)
target_compile_features(heedful_internal INTERFACE cxx_std_20)
target_compile_options(heedful_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;-Xcompiler=-Wall>")  # CMake knows CUDA C++20 only from 3.25.2

include(cmake/gpu_families.cmake)
heedful_choose_gpu_families(HEEDFUL_GPU_FAMILIES HEEDFUL_WHY_NOT_BUILT HEEDFUL_SM80_TARGETS)
if(HEEDFUL_SM80_CODE AND NOT HEEDFUL_GPU_FAMILIES MATCHES "^sm(75|80)$")
  message(FATAL_ERROR "HEEDFUL_SM80_CODE builds for one kind of GPU; set HEEDFUL_GPU_FAMILIES to sm80 or sm75 with it")
endif()

add_subdirectory(src/cpu)
if(HEEDFUL_GPU_FAMILIES)
  message(STATUS "heedful: building for the CPU and ${HEEDFUL_GPU_FAMILIES}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # each family gives its own -gencode
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the library loads where there is no driver
  enable_language(CUDA)
  add_subdirectory(src/cuda)
else()
  message(STATUS "heedful: building for the CPU alone: ${HEEDFUL_WHY_NOT_BUILT}")
endif()
add_subdirectory(src/api)
include(cmake/install.cmake)

if(HEEDFUL_SIMULATOR)
  add_subdirectory(tools/ptxsim)
endif()
if(HEEDFUL_PYTHON)
  add_subdirectory(python)
endif()
if(HEEDFUL_TESTS)
  enable_testing()
  include(cmake/googletest.cmake)
  add_subdirectory(tests/cpp)
  if(HEEDFUL_SIMULATOR)
    add_subdirectory(tests/simulator)
  endif()
endif()
