set(attention_kernels
  common/merge_parts.cu
  sm90/decode/bfloat16.cu
  sm90/decode/float16.cu
  sm90/mla/bfloat16.cu
  sm90/mla/float16.cu
  sm90/prefill/bfloat16.cu
  sm90/prefill/float16.cu)

add_library(heedful_cuda OBJECT
  ${attention_kernels}
  ../plan/decode_cut.cpp
  common/append.cu
  common/make_plan.cu
  common/merge_states.cu
  common/rotary.cu
  runtime.cpp
  sm90/backend.cpp
  sm90/decode/launch.cpp
  sm90/mla/launch.cpp
  sm90/prefill/launch.cpp
  sm90/route.cpp
  sm90/row_map.cpp)
target_link_libraries(heedful_cuda PRIVATE heedful_internal PUBLIC CUDA::cudart_static)
target_compile_definitions(heedful_cuda PRIVATE HEEDFUL_KERNEL_SAMPLE=$<BOOL:${HEEDFUL_KERNEL_SAMPLE}>)
target_compile_options(heedful_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
# The others store what they compute in the caller's cache, so they divide exactly and keep subnormals.
set_source_files_properties(${attention_kernels} PROPERTIES COMPILE_OPTIONS --use_fast_math)
