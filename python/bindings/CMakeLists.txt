# The extension module seqfuse._native, built against the stable ABI so that one wheel serves Python 3.10 and newer.
# The `python` component holds it and libseqfuse, side by side in the package folder.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(seqfuse_native MODULE ${binding_sources})
target_compile_definitions(seqfuse_native PRIVATE Py_LIMITED_API=0x030A0000)
# For `seqfuse doctor`, which compares them with the driver and the GPUs.
list(JOIN SEQFUSE_CUDA_ARCHS " " archs)
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
                            "SEQFUSE_CUDA_VERSION=\"${SEQFUSE_CUDA_VERSION}\";SEQFUSE_CUDA_ARCHS=\"${archs}\"")
target_link_libraries(seqfuse_native PRIVATE seqfuse Python::Module)
set_target_properties(seqfuse_native PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so INSTALL_RPATH $ORIGIN)

install(TARGETS seqfuse_native seqfuse DESTINATION seqfuse COMPONENT python EXCLUDE_FROM_ALL)
