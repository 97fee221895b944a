cmake_minimum_required(VERSION 3.18...3.31)
project(cige_fast LANGUAGES CXX)

option(CIGE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# NO_EXTRAS: link-time optimisation would mix the instruction sets of the variants.
pybind11_add_module(_C NO_EXTRAS
  csrc/bindings.cpp
  csrc/frequency.cpp
  csrc/parallel.cpp
  csrc/simd/avx2.cpp
  csrc/simd/avx512.cpp
  csrc/simd/portable.cpp
  csrc/simd/supported.cpp)
target_compile_features(_C PRIVATE cxx_std_17)
target_compile_options(_C PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno)
target_link_libraries(_C PRIVATE Threads::Threads)

if(CIGE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_C PRIVATE ${sanitizers} -O1 -g1)
  target_link_options(_C PRIVATE ${sanitizers})
endif()

install(TARGETS _C DESTINATION cige_fast)
