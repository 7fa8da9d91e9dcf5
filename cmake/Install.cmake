# The `library` component: libseqfuse, its headers and the files behind find_package(seqfuse).
include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/seqfuse)
install(TARGETS seqfuse EXPORT seqfuse COMPONENT library)
install(DIRECTORY include/seqfuse DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} COMPONENT library)
install(FILES ${SEQFUSE_DLPACK_DIR}/dlpack/dlpack.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/seqfuse/dependencies/dlpack
        COMPONENT library)
install(EXPORT seqfuse NAMESPACE seqfuse:: FILE seqfuse-config.cmake DESTINATION ${config_dir} COMPONENT library)
write_basic_package_version_file(seqfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/seqfuse-config-version.cmake DESTINATION ${config_dir} COMPONENT library)
