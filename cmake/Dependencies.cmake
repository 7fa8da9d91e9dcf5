# Highway and DLPack are used as headers only, so nothing of them is needed at run time. Each is taken from the
# system if it is there, and otherwise fetched at a pinned version and hash.
include(FetchContent)

function(seqfuse_find_headers variable header url sha256 subdirectory)
  find_path(${variable} ${header} PATHS /usr/include NO_CMAKE_FIND_ROOT_PATH)  # the host's serve any target
  if(${variable})
    return()
  endif()
  message(STATUS "seqfuse: ${header} is not installed (scripts/setup.sh installs it); fetching ${url}")
  # SOURCE_SUBDIR names a folder without a CMakeLists.txt, so the archive is unpacked and not built.
  FetchContent_Declare(${variable} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(${variable})
  FetchContent_GetProperties(${variable} SOURCE_DIR source)
  set(${variable} ${source}/${subdirectory} CACHE PATH "Folder that holds ${header}" FORCE)
endfunction()

seqfuse_find_headers(SEQFUSE_HIGHWAY_DIR hwy/highway.h
  https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
  e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c .)
seqfuse_find_headers(SEQFUSE_DLPACK_DIR dlpack/dlpack.h
  https://github.com/dmlc/dlpack/archive/v1.3.tar.gz
  f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f include)

# Links to just these two folders, so that a cross build never gets the host's /usr/include on its path.
set(SEQFUSE_DEPENDENCY_HEADERS ${PROJECT_BINARY_DIR}/dependencies)
file(MAKE_DIRECTORY ${SEQFUSE_DEPENDENCY_HEADERS})
if(CMAKE_HOST_WIN32)  # where a link needs a privilege
  file(COPY ${SEQFUSE_HIGHWAY_DIR}/hwy ${SEQFUSE_DLPACK_DIR}/dlpack DESTINATION ${SEQFUSE_DEPENDENCY_HEADERS})
else()
  file(CREATE_LINK ${SEQFUSE_HIGHWAY_DIR}/hwy ${SEQFUSE_DEPENDENCY_HEADERS}/hwy SYMBOLIC)
  file(CREATE_LINK ${SEQFUSE_DLPACK_DIR}/dlpack ${SEQFUSE_DEPENDENCY_HEADERS}/dlpack SYMBOLIC)
endif()

find_package(Threads REQUIRED)
