# The library, its headers and what find_package(heedful) reads. Users need no other package.
if(SKBUILD)  # a wheel has them all in the Python package's folder
  set(CMAKE_INSTALL_LIBDIR heedful)
  set(CMAKE_INSTALL_INCLUDEDIR heedful/include)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake)
if(NOT SKBUILD)
  string(APPEND package_folder /heedful)
endif()
install(TARGETS heedful EXPORT heedful INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/heedful TYPE INCLUDE)

# The OpenMP runtime keeps its name, so a process loads this one or PyTorch's, whichever comes first, and never both.
if(HEEDFUL_OWN_RUNTIMES)
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} openmp_runtime)
  install(FILES ${openmp_runtime} TYPE LIB RENAME libgomp.so.1)
  set_target_properties(heedful PROPERTIES INSTALL_RPATH $ORIGIN)
endif()

# A kernel with the user's own epilogue is compiled from the library's headers.
set(kernel_headers ${CMAKE_INSTALL_INCLUDEDIR}/heedful/experimental/kernel)
add_library(heedful_experimental INTERFACE)
set_target_properties(heedful_experimental PROPERTIES EXPORT_NAME experimental)
target_link_libraries(heedful_experimental INTERFACE heedful)
target_compile_options(heedful_experimental INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
install(TARGETS heedful_experimental EXPORT heedful INCLUDES DESTINATION ${kernel_headers})
install(DIRECTORY src/core src/cuda src/plan DESTINATION ${kernel_headers}
        FILES_MATCHING PATTERN *.hpp PATTERN *.cuh REGEX "/sm[0-9]+$" EXCLUDE)

install(EXPORT heedful NAMESPACE heedful:: FILE heedfulConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(heedfulConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/heedfulConfigVersion.cmake DESTINATION ${package_folder})
