# Finds nvcc. Sets with_cuda (0 or 1) and cuda_architectures ("8.0 9.0+PTX").

set(with_cuda 0)
set(cuda_architectures "")

find_program(nvcc NAMES $ENV{CUDACXX} nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin NO_CACHE)
if("$ENV{SAMEBITS_CUDA}" STREQUAL "0")
  message(WARNING "SAMEBITS_CUDA=0: building samebits for the CPU only.")
  return()
elseif(NOT nvcc)
  message(WARNING "nvcc was not found: building samebits for the CPU only.")
  return()
endif()

set(with_cuda 1)
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${nvcc})
endif()
enable_language(CUDA)
set(CMAKE_CUDA_ARCHITECTURES OFF)  # each source gets its own -gencode flags below
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
  message(FATAL_ERROR "samebits needs nvcc 12.5 or later, got ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Set CUDA_HOME to a newer toolkit, or SAMEBITS_CUDA=0 to build for the CPU only.")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

# Files named *_sm90a.cu use wgmma and are compiled for that target alone; planners pick them only in a 9.0 build.
function(samebits_add_cuda_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  foreach(source IN LISTS ARGN)
    if(source MATCHES "_sm90a\\.cu$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
    else()
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${gencode}")
    endif()
  endforeach()
endfunction()
