# The simulator, which takes the place of the CUDA runtime when linking, and the library linked with it.
if(NOT HEEDFUL_GPU_FAMILIES)
  message(FATAL_ERROR "HEEDFUL_SIMULATOR needs GPU kernels to run, but ${HEEDFUL_WHY_NOT_BUILT}")
endif()

add_library(ptxsim STATIC
  instructions/collective.cpp
  instructions/comparison.cpp
  instructions/control.cpp
  instructions/conversion.cpp
  instructions/copy.cpp
  instructions/floating.cpp
  instructions/integer.cpp
  instructions/matrix.cpp
  instructions/mbarrier.cpp
  instructions/memory.cpp
  instructions/mma.cpp
  instructions/tcgen05.cpp
  instructions/tcgen05_mma.cpp
  instructions/wgmma.cpp
  machine/cta.cpp
  machine/chip_memory.cpp
  machine/machine.cpp
  machine/rendezvous.cpp
  machine/warp.cpp
  machine/work.cpp
  program/decoder.cpp
  program/kernel.cpp
  program/symbols.cpp
  program/syntax.cpp
  runtime/devices.cpp
  runtime/driver.cpp
  runtime/kernels.cpp
  runtime/launch.cpp)
target_include_directories(ptxsim PUBLIC ..)
target_include_directories(ptxsim SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(ptxsim PUBLIC heedful_internal)
target_compile_options(ptxsim PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(ptxsim PRIVATE -march=x86-64-v3)
endif()

add_library(heedful_simulated SHARED $<TARGET_OBJECTS:heedful> $<TARGET_OBJECTS:heedful_cuda>)
target_link_libraries(heedful_simulated PRIVATE heedful_cpu ptxsim)
target_link_options(heedful_simulated PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
set_target_properties(heedful_simulated PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
