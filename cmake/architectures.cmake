# Chooses the CUDA architectures. Sets cuda_architectures ("8.0 9.0+PTX") and nvcc's flags for them, gencode.
cmake_minimum_required(VERSION 3.25)

# TORCH_CUDA_ARCH_LIST; or else the GPUs of this machine; or else code that runs on every supported GPU.
set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT wanted OR wanted STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" wanted "${present}")
  if(failed OR NOT wanted)
    set(wanted "8.0;9.0+PTX")
  endif()
endif()
# The names that torch knows. A name comes before any that it begins with.
foreach(named Kepler+Tesla=3.7 Kepler=3.5 Maxwell+Tegra=5.3 Maxwell=5.0 Pascal=6.0 Volta+Tegra=7.2 Volta=7.0 Turing=7.5
              Ampere+Tegra=8.7 Ampere=8.0,8.6+PTX Ada=8.9+PTX Hopper=9.0+PTX Blackwell+Tegra=11.0
              Blackwell=10.0,12.0+PTX)
  string(REPLACE "=" ";" name_and_numbers ${named})
  string(REPLACE ${name_and_numbers} wanted "${wanted}")
endforeach()
string(REGEX MATCHALL "[^ ;,]+" wanted "${wanted}")

foreach(entry IN LISTS wanted)
  if(NOT entry MATCHES "^([0-9]+)\\.([0-9])[af]?(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST needs entries like 8.0 or 9.0+PTX, got ${entry}")
  elseif(CMAKE_MATCH_1 LESS 8)
    message(WARNING "Skipping architecture ${entry}: samebits needs 8.0 or later.")
    continue()
  endif()
  set(sm ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  list(APPEND cuda_architectures "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}${CMAKE_MATCH_3}")
  list(APPEND gencode -gencode=arch=compute_${sm},code=sm_${sm})
  if(CMAKE_MATCH_3)
    list(APPEND gencode -gencode=arch=compute_${sm},code=compute_${sm})
  endif()
endforeach()
if(NOT cuda_architectures)
  message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST needs an architecture of 8.0 or later, got ${wanted}")
endif()
list(REMOVE_DUPLICATES gencode)
list(REMOVE_DUPLICATES cuda_architectures)
list(JOIN cuda_architectures " " cuda_architectures)
message(STATUS "Building CUDA kernels for ${cuda_architectures}")
