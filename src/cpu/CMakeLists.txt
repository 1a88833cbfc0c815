find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(heedful_cpu OBJECT
  append.cpp attend.cpp backend.cpp index_data.cpp instruction_set.cpp merge.cpp rotary.cpp schedule.cpp threads.cpp
  listed_keys.cpp listed_queries.cpp mask_scan.cpp packed.cpp prefix_tree.cpp shared_prefixes.cpp softmax_tasks.cpp
  square_rows.cpp)
target_link_libraries(heedful_cpu PRIVATE heedful_internal OpenMP::OpenMP_CXX)

# The kernels are compiled once per instruction set, each in its own namespace. They are optimised in every build type:
# an inline function left out of line could be merged with its copy for another set.
function(heedful_add_cpu_kernels name sources lanes registers)
  set(target heedful_cpu_${name})
  list(TRANSFORM sources PREPEND kernels/)
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PRIVATE heedful_internal)
  target_compile_definitions(${target} PRIVATE
    HEEDFUL_ISA=${name} HEEDFUL_ISA_NAME="${name}" HEEDFUL_LANES=${lanes} HEEDFUL_VECTOR_REGISTERS=${registers})
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=fast ${ARGN})
  if(HEEDFUL_SANITIZE)
    target_compile_options(${target} PRIVATE -O1)  # with their checks, -O3 takes minutes
  endif()
  target_sources(heedful_cpu INTERFACE $<TARGET_OBJECTS:${target}>)
  add_dependencies(heedful_cpu ${target})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  heedful_add_cpu_kernels(baseline kernels.cpp 4 16)
  heedful_add_cpu_kernels(avx2 "kernels.cpp;avx2/one_panel.cpp" 8 16 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  heedful_add_cpu_kernels(avx512 kernels.cpp 16 32 ${avx512})
  heedful_add_cpu_kernels(avx512_bf16 "kernels.cpp;bf16/dots.cpp" 16 32 ${avx512} -mavx512bf16)
  heedful_add_cpu_kernels(amx bf16/amx.cpp 16 32 ${avx512})
else()
  heedful_add_cpu_kernels(baseline kernels.cpp 4 32)
endif()
