# Compiles SIMD sources once per instruction set (src/cpu/isa.hpp picks among them at run time).
#
# On x86 no -m flag is passed. Highway turns the ISA on for just the functions between HWY_BEFORE_NAMESPACE() and
# HWY_AFTER_NAMESPACE(), so an inline function that other files share never holds instructions that a CPU may lack.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  set(SEQFUSE_ISAS neon)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(SEQFUSE_ISAS avx512 avx2 sse4)
else()
  message(FATAL_ERROR "seqfuse: got processor ${CMAKE_SYSTEM_PROCESSOR}, expected x86-64 or aarch64")
endif()

set(SEQFUSE_HIGHWAY_avx512 HWY_BASELINE_TARGETS=HWY_AVX3)
set(SEQFUSE_HIGHWAY_avx2 HWY_BASELINE_TARGETS=HWY_AVX2)
set(SEQFUSE_HIGHWAY_sse4 HWY_BASELINE_TARGETS=HWY_SSE4)

# Appends the objects of every ISA to the list named by `objects`.
function(seqfuse_compile_per_isa name objects)
  foreach(isa IN LISTS SEQFUSE_ISAS)
    add_library(${name}_${isa} OBJECT ${ARGN})
    target_link_libraries(${name}_${isa} PRIVATE seqfuse_options)
    target_compile_definitions(${name}_${isa} PRIVATE
      SF_ISA=${isa} HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES HWY_STATIC_DEFINE ${SEQFUSE_HIGHWAY_${isa}})
    if(isa STREQUAL "avx512")
      # GCC warns of its own intrinsics, and a precompiled header loses the pragmas with which Highway silences that.
      # The other instruction sets check the same sources.
      target_compile_options(${name}_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
    elseif(isa STREQUAL "neon")
      # GCC's first scheduling pass hoists a register tile's loads until the tile spills.
      target_compile_options(${name}_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
      # Highway 1.0.3 marks its functions +crypto, and GCC then cannot inline them into an implicit constructor.
      # Only an intrinsic would bring such an instruction in, so the code still runs on CPUs without them.
      if(NOT CMAKE_CXX_FLAGS MATCHES "-m(arch|cpu)=")
        target_compile_options(${name}_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-march=armv8-a+crypto>)
      endif()
    endif()
    list(APPEND ${objects} $<TARGET_OBJECTS:${name}_${isa}>)
  endforeach()
  set(${objects} ${${objects}} PARENT_SCOPE)
endfunction()
