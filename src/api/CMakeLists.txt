add_library(heedful SHARED
  append_kv.cpp
  append_records.cpp
  apply_rotary.cpp
  attention.cpp
  attention_call.cpp
  attention_packed.cpp
  batching.cpp
  call_memory.cpp
  dispatch.cpp
  error_record.cpp
  heads.cpp
  latent_cache.cpp
  machine.cpp
  merge_states.cpp
  overlap.cpp
  pack.cpp
  packed_argument.cpp
  plan_signature.cpp
  rotary.cpp
  scales.cpp
  scoring.cpp
  sparsity.cpp
  status.cpp
  tensor_argument.cpp
  versioned.cpp
  ../core/fault.cpp)
add_library(heedful::heedful ALIAS heedful)

target_include_directories(heedful PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(heedful PRIVATE heedful_internal heedful_cpu)
target_compile_definitions(heedful PRIVATE
  HEEDFUL_VERSION_TEXT="${PROJECT_VERSION}"
  HEEDFUL_WHY_NOT_BUILT="${HEEDFUL_WHY_NOT_BUILT}")

if(HEEDFUL_GPU_FAMILIES)
  target_compile_definitions(heedful PRIVATE HEEDFUL_WITH_CUDA)
  target_link_libraries(heedful PRIVATE heedful_cuda)
endif()

set_target_properties(heedful PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(heedful PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
set_target_properties(heedful PROPERTIES LINK_DEPENDS ${exports})
# A wheel cannot hold the symbolic links of a versioned library.
if(NOT HEEDFUL_PYTHON)
  set_target_properties(heedful PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
