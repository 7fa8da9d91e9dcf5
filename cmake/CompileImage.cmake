# Run with -P: compiles SOURCE to STEM.fatbin, checks ptxas's report (STEM.log) and writes the fatbin as the array
# SYMBOL in STEM.cpp. With STRICT a fault in the report is an error; another nvcc may find some that CI's does not.
execute_process(
  COMMAND ${NVCC} ${FLAGS} -fatbin -Xfatbin=-compress-all -Xptxas=-v -Werror=all-warnings
          -MD -MF ${STEM}.d -MT ${STEM}.cpp ${SOURCE} -o ${STEM}.fatbin
  RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${STEM}.log "${report}")
if(failed)
  message(NOTICE "${report}")
  message(FATAL_ERROR "nvcc failed on ${SOURCE}")
endif()

# Either costs a kernel a large part of its speed, and neither stops nvcc.
string(REGEX MATCHALL "[^\n]*\n[^\n]* [1-9][0-9]* bytes spill stores[^\n]*|[^\n]*Potential Performance Loss[^\n]*"
       faults "${report}")
# A line "// MAY_SPILL text" in the source excuses the spills of kernels that have the text in their name.
file(STRINGS ${SOURCE} excuses REGEX "^// MAY_SPILL ")
foreach(excuse IN LISTS excuses)
  string(REPLACE "// MAY_SPILL " "" excused "${excuse}")
  list(FILTER faults EXCLUDE REGEX "Function properties for [a-z0-9_]*${excused}")
endforeach()
if(faults)
  list(JOIN faults "\n" faults)
  message(NOTICE "${faults}")
  set(level WARNING)
  if(STRICT)
    set(level FATAL_ERROR)
  endif()
  message(${level} "${SOURCE} spills registers or serialises wgmma; the whole report is ${STEM}.log")
endif()

# As little-endian 64-bit words, which gives the alignment that the driver wants and compiles quickly.
file(READ ${STEM}.fatbin hex HEX)
string(LENGTH "${hex}" digits)
math(EXPR padding "(16 - ${digits} % 16) % 16")
string(REPEAT "0" ${padding} zeros)
string(REGEX REPLACE "(..)(..)(..)(..)(..)(..)(..)(..)" "0x\\8\\7\\6\\5\\4\\3\\2\\1,\n" words "${hex}${zeros}")
file(WRITE ${STEM}.cpp
     "#include <cstdint>\nnamespace sf::cuda {\nextern const uint64_t ${SYMBOL}[] = {\n${words}};\n}\n")
