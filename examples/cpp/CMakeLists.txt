cmake_minimum_required(VERSION 3.24)
project(heedful_cpp_example LANGUAGES CXX)

find_package(heedful 0.1 REQUIRED)

add_executable(split_and_merge split_and_merge.cpp)
target_compile_features(split_and_merge PRIVATE cxx_std_20)
target_link_libraries(split_and_merge PRIVATE heedful::heedful)
