# The library, its headers and what find_package(heedful) reads. Users need no other package.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/heedful)
install(TARGETS heedful EXPORT heedful INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/heedful TYPE INCLUDE)
install(EXPORT heedful NAMESPACE heedful:: FILE heedfulConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(heedfulConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/heedfulConfigVersion.cmake DESTINATION ${package_folder})
