# The tests link the library's objects, so that they can reach plans and layouts as well as the C ABI.
find_package(GTest REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(seqfuse_tests ${test_sources} ${SEQFUSE_OBJECTS} $<TARGET_OBJECTS:seqfuse_images>)
target_include_directories(seqfuse_tests PRIVATE .)
target_link_libraries(seqfuse_tests PRIVATE seqfuse_options GTest::gmock GTest::gtest_main)
add_test(NAME seqfuse_tests COMMAND seqfuse_tests)
