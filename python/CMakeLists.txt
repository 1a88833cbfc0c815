# Leaves an importable package in <build>/python, and installs the extension into a wheel.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(Python_SOABI MATCHES "^cpython-[0-9]+t")
  message(FATAL_ERROR "heedful does not support free-threaded Python, which ${Python_EXECUTABLE} is: its extension uses "
                      "the stable ABI and relies on the GIL. Use a standard build of Python.")
endif()

# The header alone is used. Locating the package does not import it.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util; print(importlib.util.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(HEEDFUL_DLPACK_INCLUDE dlpack/dlpack.h HINTS ${tvm_ffi_folder}/include)
if(EXISTS ${HEEDFUL_DLPACK_INCLUDE}/dlpack/dlpack.h)
  file(STRINGS ${HEEDFUL_DLPACK_INCLUDE}/dlpack/dlpack.h exchange_api REGEX "__dlpack_c_exchange_api__")
endif()
if(NOT exchange_api)
  unset(HEEDFUL_DLPACK_INCLUDE CACHE)  # so that the next run searches again
  message(FATAL_ERROR "The Python package needs dlpack/dlpack.h, version 1.3 or later. Run "
    "`${Python_EXECUTABLE} -m pip install apache-tvm-ffi`, which ships it, or set HEEDFUL_DLPACK_INCLUDE.")
endif()

set(package ${PROJECT_BINARY_DIR}/python/heedful)

Python_add_library(heedful_python MODULE
  binding/attention.cpp
  binding/call.cpp
  binding/framework.cpp
  binding/interrupt.cpp
  binding/machine.cpp
  binding/mla_decode.cpp
  binding/module.cpp
  binding/option_kinds.cpp
  binding/options.cpp
  binding/packed.cpp
  binding/parts.cpp
  binding/sparsity.cpp
  binding/stand_ins.cpp
  binding/values.cpp)
target_compile_definitions(heedful_python PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
target_include_directories(heedful_python PRIVATE .)
target_include_directories(heedful_python SYSTEM PRIVATE ${HEEDFUL_DLPACK_INCLUDE})
target_link_libraries(heedful_python PRIVATE heedful heedful_internal)
set_target_properties(heedful_python PROPERTIES
  OUTPUT_NAME _native
  SUFFIX .abi3.so
  LIBRARY_OUTPUT_DIRECTORY ${package}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN)

# Copies, not links, so that the folder can be moved to another machine.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/heedful
  heedful/*.py heedful/*.pyi heedful/*.json heedful/py.typed)
foreach(source IN LISTS sources)
  add_custom_command(OUTPUT ${package}/${source}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/heedful/${source} ${package}/${source}
    DEPENDS heedful/${source} COMMENT "Copying heedful/${source}")
endforeach()
set(library ${CMAKE_SHARED_LIBRARY_PREFIX}heedful${CMAKE_SHARED_LIBRARY_SUFFIX})
add_custom_command(OUTPUT ${package}/${library}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:heedful> ${package}/${library}
  DEPENDS heedful COMMENT "Copying ${library}")
list(TRANSFORM sources PREPEND ${package}/)
add_custom_target(heedful_package ALL DEPENDS heedful_python ${package}/${library} ${sources})

if(SKBUILD)
  install(TARGETS heedful_python LIBRARY DESTINATION heedful)
endif()
