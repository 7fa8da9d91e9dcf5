# The Ascend kernels in PTO's CPU simulator, whose bfloat16 is that of C++23.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14)
  message(FATAL_ERROR "The Ascend tests need g++ 14 or later, not ${CMAKE_CXX_COMPILER_ID} "
                      "${CMAKE_CXX_COMPILER_VERSION}. scripts/test-ascend.sh installs one.")
endif()
if(NOT SEQFUSE_GTEST_SOURCE)
  find_package(GTest REQUIRED)
endif()

file(GLOB ascend_test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(seqfuse_ascend_tests ${ascend_test_sources})
set_target_properties(seqfuse_ascend_tests PROPERTIES CXX_STANDARD 23)
target_compile_definitions(seqfuse_ascend_tests PRIVATE __CPU_SIM PTO_CPU_SIM_ENABLE_BF16)
# The simulator checks its bounds with assert, and sees one buffer as every dtype.
target_compile_options(seqfuse_ascend_tests PRIVATE -O1 -UNDEBUG -fno-strict-aliasing)
target_link_libraries(seqfuse_ascend_tests PRIVATE seqfuse_ascend GTest::gtest_main ${CMAKE_DL_LIBS})
add_test(NAME seqfuse_ascend_tests COMMAND seqfuse_ascend_tests)
# Later versions of the simulator default to a larger buffer than the 910B's.
set_tests_properties(seqfuse_ascend_tests PROPERTIES ENVIRONMENT PTO_CPU_SIM_UB_BYTES=196608)
