cmake_minimum_required(VERSION 3.24)
project(icl_engine LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# torch is imported first, so the module finds torch's OpenMP runtime loaded and shares its threads.
find_package(OpenMP)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "No OpenMP: the CPU kernels will use one thread.")
endif()

pybind11_add_module(_native NO_EXTRAS bindings/module.cpp csrc/cpu/dispatch.cpp)
target_include_directories(_native PRIVATE csrc)

function(add_cpu_kernels isa)
  add_library(${isa} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE ICL_ISA=${isa})
  target_compile_options(${isa} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_libraries(${isa} PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

add_cpu_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE ICL_X86)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_cpu_kernels(avx2 -mavx2 -mfma)
  add_cpu_kernels(avx512 ${avx512})
  add_cpu_kernels(avx512_bf16 ${avx512} -mavx512bf16)
endif()

# ICL_ENGINE_CUDA=0 in the environment builds the CPU part alone.
if(NOT "$ENV{ICL_ENGINE_CUDA}" STREQUAL "0")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    message(STATUS "Building the CUDA kernel. If that fails, set ICL_ENGINE_CUDA=0 to leave it out.")
    target_sources(_native PRIVATE csrc/cuda/variance.cu)
    target_compile_definitions(_native PRIVATE ICL_CUDA)
    # Linked statically, the runtime looks for the driver only when called: the module imports without one.
    set_target_properties(_native PROPERTIES
      CUDA_ARCHITECTURES "80-real;90-real;90-virtual" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  endif()
endif()
