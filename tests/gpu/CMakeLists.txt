# Tests of the PTX and tile layers. They embed their own kernels in place of the library's, and skip without a GPU.
find_package(GTest REQUIRED)

seqfuse_add_images(seqfuse_probe_images ${CMAKE_CURRENT_SOURCE_DIR})
add_executable(seqfuse_gpu_tests tile_test.cpp ${SEQFUSE_OBJECTS} $<TARGET_OBJECTS:seqfuse_probe_images>)
target_link_libraries(seqfuse_gpu_tests PRIVATE seqfuse_options GTest::gtest_main)
add_test(NAME seqfuse_gpu_tests COMMAND seqfuse_gpu_tests)
