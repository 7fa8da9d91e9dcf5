cmake_minimum_required(VERSION 3.24)
project(seqfuse VERSION 0.1.0 LANGUAGES C CXX)

option(SEQFUSE_PYTHON "Build the Python extension" OFF)
option(SEQFUSE_TESTS "Build the C++ tests" OFF)
option(SEQFUSE_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SEQFUSE_WERROR})

# Reading these and Highway's header is half of the time that a source takes, so they are precompiled.
set(SEQFUSE_COMMON_HEADERS <algorithm> <array> <atomic> <cmath> <limits> <sstream> <stdexcept> <string> <vector>)
if(CMAKE_CXX_COMPILER_LAUNCHER AND NOT DEFINED CMAKE_DISABLE_PRECOMPILE_HEADERS)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)  # ccache would cache nothing
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/CpuKernels.cmake)
include(cmake/CudaImages.cmake)
if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
endif()
if(MSVC)
  add_compile_options(/utf-8 /bigobj /Zc:preprocessor)
else()
  add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
endif()

# What all code that sees the library's inside is compiled with.
add_library(seqfuse_options INTERFACE)
target_include_directories(seqfuse_options INTERFACE include src)
target_include_directories(seqfuse_options SYSTEM INTERFACE ${SEQFUSE_DEPENDENCY_HEADERS})
target_compile_definitions(seqfuse_options INTERFACE SEQFUSE_BUILDING SEQFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(seqfuse_options INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# Sources are found by name, so a new operator adds folders and edits no build file.
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS src/*.simd.cpp)
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "\\.simd\\.cpp$")

seqfuse_add_images(seqfuse_images ${PROJECT_SOURCE_DIR}/src/cuda)  # the longest jobs, so the first to start
add_library(seqfuse_host OBJECT ${host_sources})
target_link_libraries(seqfuse_host PRIVATE seqfuse_options)
target_precompile_headers(seqfuse_host PRIVATE ${SEQFUSE_COMMON_HEADERS})
set(SEQFUSE_OBJECTS $<TARGET_OBJECTS:seqfuse_host>)
seqfuse_compile_per_isa(seqfuse_simd SEQFUSE_OBJECTS ${simd_sources})
foreach(isa IN LISTS SEQFUSE_ISAS)
  target_precompile_headers(seqfuse_simd_${isa} PRIVATE ${SEQFUSE_COMMON_HEADERS} <hwy/highway.h>)
endforeach()

add_library(seqfuse SHARED ${SEQFUSE_OBJECTS} $<TARGET_OBJECTS:seqfuse_images>)
add_library(seqfuse::seqfuse ALIAS seqfuse)
target_link_libraries(seqfuse PRIVATE $<BUILD_INTERFACE:seqfuse_options>)
target_include_directories(seqfuse INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(seqfuse SYSTEM INTERFACE
  $<BUILD_INTERFACE:${SEQFUSE_DEPENDENCY_HEADERS}>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/seqfuse/dependencies>)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(seqfuse PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map
                                      LINKER:--no-undefined LINKER:-z,nodelete)
endif()

include(cmake/Ascend.cmake)
include(cmake/Install.cmake)
if(SEQFUSE_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(SEQFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(SEQFUSE_HAS_CUDA AND NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(tests/gpu)
  endif()
endif()
