# The Ascend kernels (docs/kernels/ascend.md): headers on the PTO tile library, which have run only in its simulator.
# They add nothing to libseqfuse.
option(SEQFUSE_ASCEND "Find the PTO tile library for the simulator-tested Ascend kernels" OFF)
if(NOT SEQFUSE_ASCEND)
  return()
endif()

find_path(SEQFUSE_PTO_DIR pto/pto-inst.hpp
  HINTS ENV ASCEND_HOME_PATH ENV ASCEND_TOOLKIT_HOME
  PATHS /usr/local/Ascend/cann /usr/local/Ascend/ascend-toolkit/latest
  PATH_SUFFIXES include ${CMAKE_HOST_SYSTEM_PROCESSOR}-linux/include
  DOC "Folder that holds pto/pto-inst.hpp" NO_CMAKE_FIND_ROOT_PATH)
if(NOT EXISTS "${SEQFUSE_PTO_DIR}/pto/pto-inst.hpp")
  message(FATAL_ERROR "SEQFUSE_ASCEND needs pto/pto-inst.hpp, and SEQFUSE_PTO_DIR is '${SEQFUSE_PTO_DIR}'. Set it to "
                      "the folder that holds pto/, or set ASCEND_HOME_PATH to an install of CANN 9.")
endif()

add_library(seqfuse_ascend INTERFACE)
target_include_directories(seqfuse_ascend INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(seqfuse_ascend SYSTEM INTERFACE ${SEQFUSE_PTO_DIR})

if(SEQFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/ascend)
endif()
