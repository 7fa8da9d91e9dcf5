# The tests link the library's objects, so that they can reach plans and layouts as well as the C ABI.
set(SEQFUSE_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, to build it too; a cross build has no installed copy")
if(SEQFUSE_GTEST_SOURCE)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${SEQFUSE_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
  set_target_properties(gtest gtest_main gmock PROPERTIES COMPILE_OPTIONS "-O0;-w")
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB_RECURSE test_simd_sources CONFIGURE_DEPENDS *.simd.cpp)
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER test_sources EXCLUDE REGEX "\\.simd\\.cpp$")
seqfuse_compile_per_isa(seqfuse_test_simd test_sources ${test_simd_sources})

add_executable(seqfuse_tests ${test_sources} ${SEQFUSE_OBJECTS} $<TARGET_OBJECTS:seqfuse_images>)
target_include_directories(seqfuse_tests PRIVATE .)
target_link_libraries(seqfuse_tests PRIVATE seqfuse_options GTest::gmock GTest::gtest_main)
target_precompile_headers(seqfuse_tests PRIVATE ${SEQFUSE_COMMON_HEADERS} <random> <gmock/gmock.h>)
# Test code is mostly macros, which take far longer to optimise than to run.
target_compile_options(seqfuse_tests PRIVATE $<$<CONFIG:Release>:-O1>)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  # QEMU 7 fails an assertion of its own when the child of a threaded program starts a thread.
  set(test_options --gtest_filter=-Threads.SurviveAFork)
endif()
add_test(NAME seqfuse_tests COMMAND seqfuse_tests ${test_options})

# The threads again, with an OpenMP runtime in the process as there is beside PyTorch. Sanitizers allow no preload.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_test(NAME seqfuse_tests_openmp COMMAND seqfuse_tests --gtest_filter=Threads.*:*AnyNumberOfThreads)
  set_tests_properties(seqfuse_tests_openmp PROPERTIES ENVIRONMENT LD_PRELOAD=libgomp.so.1)
endif()

# Never built: this puts the examples in compile_commands.json, for the linter. scripts/test-install.sh runs them.
add_library(seqfuse_examples OBJECT EXCLUDE_FROM_ALL ../../examples/c/attention.c ../../examples/cpp/attention.cpp)
target_link_libraries(seqfuse_examples PRIVATE seqfuse::seqfuse)
