enable_language(C)

# These see only the public headers, as a user does. Optimising them would cost far more time than it saves.
add_executable(heedful_tests
  abi_test.cpp cpp_api_test.cpp memory_test.cpp mla_test.cpp plan_test.cpp refusal_test.cpp sparse_test.cpp
  step.cpp)
target_compile_features(heedful_tests PRIVATE cxx_std_20)
target_compile_options(heedful_tests PRIVATE -O0 -Wall -Wextra -Wshadow)
target_link_libraries(heedful_tests PRIVATE heedful::heedful GTest::gtest_main)
gtest_discover_tests(heedful_tests DISCOVERY_MODE PRE_TEST)

add_executable(heedful_fuzz
  fuzz/call.cpp fuzz/corrupt.cpp fuzz/draw.cpp fuzz/elements.cpp fuzz/fuzz_test.cpp fuzz/openmp_order.cpp
  fuzz/packed.cpp fuzz/records.cpp fuzz/reference.cpp fuzz/sparsity_drawing.cpp fuzz/visibility.cpp)
target_compile_features(heedful_fuzz PRIVATE cxx_std_20)
target_compile_options(heedful_fuzz PRIVATE -Og -Wall -Wextra -Wshadow)
target_link_libraries(heedful_fuzz PRIVATE heedful::heedful GTest::gtest_main ${CMAKE_DL_LIBS})
gtest_discover_tests(heedful_fuzz DISCOVERY_MODE PRE_TEST)

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_executable(heedful_schedule_tests
  cpu_schedule_test.cpp ${PROJECT_SOURCE_DIR}/src/cpu/schedule.cpp ${PROJECT_SOURCE_DIR}/src/cpu/square_rows.cpp
  ${PROJECT_SOURCE_DIR}/src/cpu/threads.cpp)
target_compile_options(heedful_schedule_tests PRIVATE -O0)
target_link_libraries(heedful_schedule_tests PRIVATE heedful_internal OpenMP::OpenMP_CXX GTest::gtest_main)
gtest_discover_tests(heedful_schedule_tests DISCOVERY_MODE PRE_TEST)

add_executable(heedful_planner_tests
  planner_test.cpp prefix_planner_test.cpp ${PROJECT_SOURCE_DIR}/src/plan/memory.cpp ${PROJECT_SOURCE_DIR}/src/plan/route.cpp)
target_compile_options(heedful_planner_tests PRIVATE -Og)
target_link_libraries(heedful_planner_tests PRIVATE heedful_internal GTest::gtest_main)
gtest_discover_tests(heedful_planner_tests DISCOVERY_MODE PRE_TEST)

add_executable(frozen_layout frozen_layout.c)
set_target_properties(frozen_layout PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(frozen_layout PRIVATE -Wall -Wextra -pedantic-errors)
target_link_libraries(frozen_layout PRIVATE heedful::heedful)
add_test(NAME Abi.IsC99AndKeepsItsLayout COMMAND frozen_layout)

add_test(NAME Abi.IsAllThatTheLibraryExports
  COMMAND ${CMAKE_COMMAND} -DLIBRARY=$<TARGET_FILE:heedful> -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)

# Each example is a project of its own, which finds an installed heedful and fails if its results are wrong.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME Package.Installs COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME Package.IsRemoved COMMAND ${CMAKE_COMMAND} -E rm -rf ${prefix})
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.IsRemoved PROPERTIES FIXTURES_CLEANUP installed)

function(heedful_add_example_test folder program)
  set(warnings "-Wall -Wextra -Wshadow -Wpedantic -Werror")
  add_test(NAME Package.Runs_${program}
    COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/${folder} example_${folder}
      --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
      --build-options --no-warn-unused-cli -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON
        -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
        -DCMAKE_C_FLAGS=${warnings} -DCMAKE_CXX_FLAGS=${warnings} ${ARGN}
      --test-command ${program})
  set_tests_properties(Package.Runs_${program} PROPERTIES FIXTURES_REQUIRED installed)
endfunction()
heedful_add_example_test(c serving_step)
heedful_add_example_test(cpp split_and_merge)

heedful_find_nvcc(why_no_nvcc)
if(NOT why_no_nvcc)
  heedful_add_example_test(cuda gated_output -DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER})
  set_tests_properties(Package.Runs_gated_output PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped: this example needs a GPU")
endif()
