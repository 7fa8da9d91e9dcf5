# The extension module seqfuse._native, built against the stable ABI so that one wheel serves Python 3.10 and newer.
# The `python` component holds it and libseqfuse, side by side in the package folder.
set(SEQFUSE_TARGET_PYTHON "" CACHE PATH "For a cross build: the folder that the target's Python is installed in")

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(seqfuse_native MODULE ${binding_sources})
target_compile_definitions(seqfuse_native PRIVATE Py_LIMITED_API=0x030A0000)
# For `seqfuse doctor`, which compares them with the driver and the GPUs.
list(JOIN SEQFUSE_CUDA_ARCHS " " archs)
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
                            "SEQFUSE_CUDA_VERSION=\"${SEQFUSE_CUDA_VERSION}\";SEQFUSE_CUDA_ARCHS=\"${archs}\"")
target_link_libraries(seqfuse_native PRIVATE seqfuse)
set_target_properties(seqfuse_native PROPERTIES PREFIX "" OUTPUT_NAME _native)

if(SEQFUSE_TARGET_PYTHON AND WIN32)
  target_include_directories(seqfuse_native SYSTEM PRIVATE ${SEQFUSE_TARGET_PYTHON}/include)
  target_compile_definitions(seqfuse_native PRIVATE MS_WIN64)
  target_link_libraries(seqfuse_native PRIVATE ${SEQFUSE_TARGET_PYTHON}/libs/python3.lib)
elseif(SEQFUSE_TARGET_PYTHON)
  file(GLOB headers ${SEQFUSE_TARGET_PYTHON}/include/python3.*)
  target_include_directories(seqfuse_native SYSTEM PRIVATE ${headers})
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  target_include_directories(seqfuse_native SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  if(WIN32)
    # Python::Module would tie the extension to one release's DLL.
    list(GET Python_LIBRARY_DIRS 0 folder)
    target_link_libraries(seqfuse_native PRIVATE ${folder}/python3.lib)
  endif()
endif()

if(WIN32)
  set_target_properties(seqfuse_native PROPERTIES SUFFIX .pyd)
else()
  set_target_properties(seqfuse_native PROPERTIES SUFFIX .abi3.so INSTALL_RPATH $ORIGIN)
endif()

install(TARGETS seqfuse_native seqfuse
        LIBRARY DESTINATION seqfuse COMPONENT python EXCLUDE_FROM_ALL
        RUNTIME DESTINATION seqfuse COMPONENT python EXCLUDE_FROM_ALL)
