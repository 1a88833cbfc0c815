set(sm75_kernels decode/sm75_float16.cu sm80/turing.cu sparse/sm75_float16.cu)
set(sm75_host sm80/backend.cpp sm80/launch.cpp)
set(sm80_kernels
  decode/sm80_bfloat16.cu
  decode/sm80_float16.cu
  short_prefill/sm80.cu
  sm80/bfloat16.cu
  sm80/float16.cu
  sparse/sm80_bfloat16.cu
  sparse/sm80_float16.cu)
set(sm80_host ${sm75_host})
if(HEEDFUL_KERNEL_SAMPLE)
  list(SUBLIST HEEDFUL_SM80_TARGETS 0 1 HEEDFUL_SM80_TARGETS)
endif()
if(HEEDFUL_SM80_CODE)
  set(sm75_targets -gencode=arch=compute_75,code=sm_${HEEDFUL_SM80_CODE})
  set(sm80_targets -gencode=arch=compute_80,code=sm_${HEEDFUL_SM80_CODE})
else()
  set(sm75_targets -gencode=arch=compute_75,code=sm_75)
  list(TRANSFORM HEEDFUL_SM80_TARGETS PREPEND -gencode=arch=compute_80,code=sm_ OUTPUT_VARIABLE sm80_targets)
  # The PTX is for any other card, whose driver compiles it on first use.
  list(APPEND sm80_targets -gencode=arch=compute_80,code=compute_80)
endif()

set(sm90_kernels
  decode/sm90_bfloat16.cu
  decode/sm90_float16.cu
  short_prefill/sm90.cu
  sm90/mla/bfloat16.cu
  sm90/mla/float16.cu
  sm90/prefill/bfloat16.cu
  sm90/prefill/float16.cu
  sm90/prefill/value_copy.cu
  sm90/slim_mla/bfloat16.cu
  sm90/slim_mla/float16.cu
  sparse/sm90_bfloat16.cu
  sparse/sm90_float16.cu)
set(sm90_host
  pipeline/ragged_tensor_map.cpp
  sm90/backend.cpp
  sm90/mla/launch.cpp
  sm90/prefill/launch.cpp
  sm90/slim_mla/launch.cpp)
set(sm90_targets -gencode=arch=compute_90a,code=sm_90a)

set(sm100_kernels sm100/bfloat16.cu sm100/float16.cu sm100/fp8.cu)
set(sm100_host pipeline/ragged_tensor_map.cpp sm100/backend.cpp)
set(sm100_targets -gencode=arch=compute_100a,code=sm_100a)

# These store what they compute in the caller's cache, so they divide exactly and keep subnormals.
set(exact_kernels
  common/append.cu
  common/append_records.cu
  common/merge_states.cu
  common/rotary.cu
  common/slot_clashes.cu
  packed/pack.cu)
set(fast_kernels
  common/combine.cu
  common/make_plan.cu
  packed/attention.cu
  sparse/classify.cu
  sparse/find_unions.cu
  sparse/key_padding.cu)

add_library(heedful_cuda OBJECT
  ${exact_kernels}
  ${fast_kernels}
  ../plan/memory.cpp
  ../plan/route.cpp
  common/gpu_backend.cpp
  common/support.cpp
  decode/launch.cpp
  packed/launch.cpp
  runtime.cpp
  short_prefill/launch.cpp
  sparse/dense_squares.cpp
  sparse/launch.cpp)
set(all_targets "")
foreach(family IN LISTS HEEDFUL_GPU_FAMILIES)
  if(HEEDFUL_SIMULATOR)  # it reads each target's PTX from the objects
    list(TRANSFORM ${family}_targets REPLACE "(compute_[0-9a-z]+),.*" "\\1,code=\\1" OUTPUT_VARIABLE ptx_targets)
    if(HEEDFUL_SIMULATOR STREQUAL "PTX")
      set(${family}_targets -lineinfo)
    endif()
    list(APPEND ${family}_targets ${ptx_targets} --no-compress)
  endif()
  target_sources(heedful_cuda PRIVATE ${${family}_kernels} ${${family}_host})
  set_source_files_properties(${${family}_kernels} PROPERTIES COMPILE_OPTIONS "${${family}_targets};--use_fast_math")
  list(APPEND all_targets ${${family}_targets})
  string(TOUPPER HEEDFUL_WITH_${family} macro)
  target_compile_definitions(heedful_cuda INTERFACE ${macro} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${macro}>)
endforeach()
set_source_files_properties(${exact_kernels} PROPERTIES COMPILE_OPTIONS "${all_targets}")
set_source_files_properties(${fast_kernels} PROPERTIES COMPILE_OPTIONS "${all_targets};--use_fast_math")
# sm100 never runs this one, which is slow to compile.
if(NOT HEEDFUL_GPU_FAMILIES STREQUAL "sm100")
  list(FILTER all_targets EXCLUDE REGEX compute_100a)
  set_source_files_properties(packed/attention.cu PROPERTIES COMPILE_OPTIONS "${all_targets};--use_fast_math")
endif()

# The runtime is the one that nvcc links. FindCUDAToolkit can pair nvcc with another toolkit's.
target_link_libraries(heedful_cuda PRIVATE heedful_internal)
target_include_directories(heedful_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(heedful_cuda PRIVATE
  HEEDFUL_KERNEL_SAMPLE=$<BOOL:${HEEDFUL_KERNEL_SAMPLE}>
  HEEDFUL_SM80_CODE=$<IF:$<BOOL:${HEEDFUL_SM80_CODE}>,${HEEDFUL_SM80_CODE},0>)
target_compile_options(heedful_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
