cmake_minimum_required(VERSION 3.24)
project(seqfuse_cpp_example LANGUAGES CXX)

find_package(seqfuse REQUIRED)
add_executable(attention attention.cpp)
target_compile_features(attention PRIVATE cxx_std_20)
target_link_libraries(attention PRIVATE seqfuse::seqfuse)
