# The only description of the build. It makes three files:
#   libsamebits.so        the ops and kernels, free of torch, installed with its headers for find_package(samebits)
#   libsamebits_torch.so  torch.ops.samebits, through torch's stable ABI   (needs -DSAMEBITS_TORCH_DIR)
#   _host.*.so            plans and build information, through pybind11    (needs -Dpybind11_DIR)
cmake_minimum_required(VERSION 3.25)
project(samebits LANGUAGES CXX)

set(SAMEBITS_TORCH_DIR "" CACHE PATH "The installed torch package, 2.10 or later")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

include(cmake/cuda.cmake)

# A compiler cache is used where there is one, unless the caller names a launcher, which may be an empty one.
find_program(compiler_cache NAMES ccache sccache NO_CACHE)
foreach(launcher CMAKE_CXX_COMPILER_LAUNCHER CMAKE_CUDA_COMPILER_LAUNCHER)
  if(compiler_cache AND NOT DEFINED ${launcher} AND NOT DEFINED ENV{${launcher}})
    set(${launcher} ${compiler_cache})
  endif()
endforeach()

# A compiler that fuses a * b + c in one instantiation and not in another changes bits, so every fusion is written out.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xptxas=-warn-spills>")
include_directories(csrc csrc/include)

file(GLOB op_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/ops/*/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/core/cpu/*.cpp csrc/ops/*/cpu/*.cpp)
add_library(samebits SHARED ${op_sources} ${cpu_sources})
target_link_options(samebits PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

# Compiles the CPU kernels once more. The linker keeps the first copy of an inline function that several objects emit,
# so the instruction sets must be added from the oldest to the newest.
function(samebits_add_isa name)
  add_library(cpu_${name} OBJECT ${cpu_sources})
  target_compile_definitions(cpu_${name} PRIVATE SAMEBITS_ISA_${name})
  target_compile_options(cpu_${name} PRIVATE -mavx2 -mfma -mf16c ${ARGN})
  target_link_libraries(samebits PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
  add_dependencies(samebits cpu_${name})
endfunction()

set(for_x86 0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(for_x86 1)
  samebits_add_isa(AVX2)
  samebits_add_isa(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(with_cuda)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/core/cuda/*.cu csrc/ops/*/cuda/*.cu)
  samebits_add_cuda_sources(samebits ${cuda_sources})
endif()

target_compile_definitions(samebits PRIVATE SAMEBITS_WITH_CUDA=${with_cuda} SAMEBITS_FOR_X86=${for_x86})
set_source_files_properties(csrc/core/device.cpp PROPERTIES
                            COMPILE_DEFINITIONS "SAMEBITS_CUDA_ARCHITECTURES=\"${cuda_architectures}\"")
include(cmake/package.cmake)

if(SAMEBITS_TORCH_DIR)
  # Not find_package(Torch), which would replace the CUDA architectures and flags.
  file(GLOB torch_sources CONFIGURE_DEPENDS csrc/binding/torch_*.cpp)
  add_library(samebits_torch MODULE ${torch_sources})
  target_include_directories(samebits_torch SYSTEM PRIVATE ${SAMEBITS_TORCH_DIR}/include)
  target_compile_definitions(samebits_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_link_libraries(samebits_torch PRIVATE samebits ${SAMEBITS_TORCH_DIR}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
  install(TARGETS samebits_torch LIBRARY DESTINATION .)
endif()

if(pybind11_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS csrc/binding/python_*.cpp)
  pybind11_add_module(_host NO_EXTRAS ${python_sources})
  target_link_libraries(_host PRIVATE samebits)
  install(TARGETS _host LIBRARY DESTINATION .)
endif()
