# Compiles device-only .cu files to fatbins and embeds them. nvcc never links anything, so CMake's CUDA language and
# the CUDA runtime stay out of the build.
set(SEQFUSE_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO (when nvcc is found)")
set(SEQFUSE_CUDA_ARCHS 80 90 CACHE STRING "Architectures of the portable kernels, from 80 on")
set(SEQFUSE_CUDA_CACHE "" CACHE PATH "A folder in which builds share their compiled GPU kernels")
option(SEQFUSE_CUDA_DEBUG "Add line numbers, and trap on a barrier that is never released" OFF)

if(SEQFUSE_CUDA)
  find_program(SEQFUSE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(SEQFUSE_CUDA AND SEQFUSE_NVCC)
  set(SEQFUSE_HAS_CUDA ON)
  execute_process(COMMAND ${SEQFUSE_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX MATCH "release ([0-9.]+)" nvcc_release "${nvcc_banner}")
  set(SEQFUSE_CUDA_VERSION ${CMAKE_MATCH_1})
  file(REAL_PATH ${SEQFUSE_NVCC} nvcc_file)
  cmake_path(GET nvcc_file PARENT_PATH nvcc_folder)
  find_program(SEQFUSE_FATBINARY fatbinary HINTS ${nvcc_folder} NO_CACHE REQUIRED)
elseif(SEQFUSE_CUDA STREQUAL "AUTO")
  message(WARNING "seqfuse: nvcc was not found, so this build is CPU-only")
elseif(SEQFUSE_CUDA)
  message(FATAL_ERROR "seqfuse: SEQFUSE_CUDA is on, but nvcc was not found")
endif()

# Makes an object library that defines sf::cuda::embedded_images() for the .cu files below `root`. Each one's fatbin
# and ptxas report land in images/ in the build folder. A file named *_sm90.cu is built for Hopper alone; any other
# for SEQFUSE_CUDA_ARCHS, and as PTX for later cards.
function(seqfuse_add_images target root)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/images)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CompileImage.cmake)
  set(include ${PROJECT_SOURCE_DIR}/src)
  set(flags -std=c++20 --expt-relaxed-constexpr -I${include})
  if(SEQFUSE_CUDA_DEBUG)
    list(APPEND flags -lineinfo -DSF_BARRIER_TIMEOUT)
  endif()
  set(sources)
  if(SEQFUSE_HAS_CUDA)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${root} ${root}/*.cu)
  endif()
  add_library(${target} OBJECT ${folder}/table.cpp)
  target_link_libraries(${target} PRIVATE seqfuse_options)
  foreach(source IN LISTS sources)
    string(REGEX REPLACE "\\.cu$" "" name ${source})
    string(MAKE_C_IDENTIFIER ${name} symbol)
    set(archs ${SEQFUSE_CUDA_ARCHS})
    if(name MATCHES "_sm90$")
      set(archs 90a)
    endif()
    add_custom_command(
      OUTPUT ${folder}/${symbol}.cpp
      COMMAND ${CMAKE_COMMAND} -DNVCC=${SEQFUSE_NVCC} -DFATBINARY=${SEQFUSE_FATBINARY} "-DFLAGS=${flags}"
              "-DARCHS=${archs}" -DINCLUDE=${include} -DCACHE_FOLDER=${SEQFUSE_CUDA_CACHE} -DSOURCE=${root}/${source}
              -DSTEM=${folder}/${symbol} -DSYMBOL=${symbol} -DSTRICT=${SEQFUSE_WERROR} -P ${script}
      DEPENDS ${root}/${source} ${script}
      DEPFILE ${folder}/${symbol}.d
      COMMENT "Compiling GPU kernels ${source}"
      VERBATIM)
    target_sources(${target} PRIVATE ${folder}/${symbol}.cpp)
    string(APPEND declarations "extern const uint64_t ${symbol}[];\n")
    string(APPEND entries "      {\"${name}\", ${symbol}},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${folder}/table.cpp CONTENT [[
#include <cstdint>
#include <vector>

#include "cuda/driver/image.hpp"

namespace sf::cuda {
@declarations@
std::span<const Image> embedded_images() {
  static const std::vector<Image> images = {
@entries@  };
  return images;
}
}
]] @ONLY)
endfunction()
