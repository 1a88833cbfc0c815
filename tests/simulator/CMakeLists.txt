# CUTLASS's headers: those that are installed, if they are new enough, or else those in NVIDIA's Python package.
set(cutlass_version 4.2.0.0)
set(cutlass_package ${PROJECT_BINARY_DIR}/_deps/cutlass)
macro(heedful_find_cutlass)
  find_path(HEEDFUL_CUTLASS_INCLUDE cutlass/gemm/collective/sm100_mma_warpspecialized_mixed_input.hpp
    HINTS ENV CUTLASS_PATH ${cutlass_package}/cutlass_library/source PATH_SUFFIXES include ${ARGN})
endmacro()
heedful_find_cutlass()
if(NOT HEEDFUL_CUTLASS_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${Python_EXECUTABLE} -m pip install --quiet
    --disable-pip-version-check --no-compile --no-deps --target ${cutlass_package} nvidia-cutlass==${cutlass_version})
  heedful_find_cutlass(REQUIRED)
endif()

set(gemms cutlass/bfloat16.cu cutlass/float16_transposed.cu cutlass/fp8.cu cutlass/fp8_transposed.cu
  cutlass/mixed_input.cu)
add_executable(cutlass_gemms ${gemms} cutlass/gemms_test.cpp)
target_include_directories(cutlass_gemms SYSTEM PRIVATE ${HEEDFUL_CUTLASS_INCLUDE})
target_compile_definitions(cutlass_gemms PRIVATE NDEBUG)  # an assertion is a call, which is not simulated
set_source_files_properties(${gemms} PROPERTIES COMPILE_OPTIONS
  "-gencode=arch=compute_100a,code=compute_100a;--no-compress;--expt-relaxed-constexpr;-Xcompiler=-O0;-w")
target_link_libraries(cutlass_gemms PRIVATE ptxsim GTest::gtest_main)
set_target_properties(cutlass_gemms PROPERTIES CUDA_RUNTIME_LIBRARY None)
gtest_discover_tests(cutlass_gemms DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
