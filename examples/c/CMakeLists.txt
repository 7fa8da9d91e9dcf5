cmake_minimum_required(VERSION 3.24)
project(seqfuse_c_example LANGUAGES C)

find_package(seqfuse REQUIRED)
add_executable(attention attention.c)
target_compile_features(attention PRIVATE c_std_99)
target_link_libraries(attention PRIVATE seqfuse::seqfuse)
