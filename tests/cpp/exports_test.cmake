# cmake -DLIBRARY=libheedful.so -P exports_test.cmake
# The library exports exactly the functions of its headers, and loads on a machine that has nothing of CUDA.
cmake_minimum_required(VERSION 3.24)

file(READ ${CMAKE_CURRENT_LIST_DIR}/../../include/heedful/heedful.h header)
file(READ ${CMAKE_CURRENT_LIST_DIR}/../../include/heedful/experimental/launch.h experimental)
string(APPEND header "${experimental}")
string(REGEX MATCHALL "\nHEEDFUL_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".* " "")
list(SORT declared)

execute_process(COMMAND nm --dynamic --defined-only --format=posix ${LIBRARY}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")
list(TRANSFORM exported REPLACE " .*" "")
list(SORT exported)
if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "The headers declare\n  ${declared}\nbut ${LIBRARY} exports\n  ${exported}")
endif()

execute_process(COMMAND readelf --dynamic ${LIBRARY} OUTPUT_VARIABLE section COMMAND_ERROR_IS_FATAL ANY)
if(section MATCHES "NEEDED[^\n]*(lib(cu|nv)[^]\n]*)")
  message(FATAL_ERROR "${LIBRARY} needs ${CMAKE_MATCH_1} to load")
endif()
