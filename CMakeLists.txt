cmake_minimum_required(VERSION 3.26)
project(jax_mla LANGUAGES CXX)

option(JAX_MLA_ONE_SHAPE "Build only DeepSeek V3's dims, without fp16, for short tuning rounds" OFF)
set(JAX_MLA_OPERATIONS cache decode fused indexer loss prefill sparse CACHE STRING "The folders of csrc to build")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

include(cmake/Toolchain.cmake)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)

find_package(nanobind CONFIG REQUIRED)
set(sources csrc/module.cc)
foreach(folder common ${JAX_MLA_OPERATIONS})
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" csrc/${folder}/*.cc csrc/${folder}/*.cu)
  list(APPEND sources ${found})
endforeach()

# The decode kernel has a file for each core and kind of call, so that they compile in parallel.
if(decode IN_LIST JAX_MLA_OPERATIONS)
  foreach(CORE Wide Narrow Sm80)
    foreach(KIND Plain General Sparse Invariant SparseInvariant)
      if(CORE STREQUAL Sm80 AND KIND STREQUAL Plain)
        continue()
      endif()
      string(TOLOWER "decode/${CORE}/${KIND}.cu" name)
      configure_file(csrc/decode/instance.cu.in ${name} @ONLY)
      list(APPEND sources "${CMAKE_CURRENT_BINARY_DIR}/${name}")
      if(CORE STREQUAL Wide AND KIND MATCHES Invariant)
        # Otherwise ptxas scales a whole accumulator before it rounds any of it, and spills after every segment.
        set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/${name}"
                                    PROPERTIES COMPILE_OPTIONS -Xptxas=--register-usage-level=0)
      endif()
    endforeach()
  endforeach()
endif()

nanobind_add_module(_kernels STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS)
set(targets _kernels)

# Moves the sources that match `pattern` to a library of their own, which is compiled for other architectures.
macro(compile_for name architectures pattern)
  set(matching ${sources})
  list(FILTER matching INCLUDE REGEX "${pattern}")
  list(FILTER sources EXCLUDE REGEX "${pattern}")
  if(matching)
    add_library(${name} OBJECT ${matching})
    set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
    target_link_libraries(_kernels PRIVATE ${name})
    list(APPEND targets ${name})
  endif()
endmacro()

# Every GPU from Ampere on runs these: as machine code for 8.x, and as PTX that the driver compiles on others.
compile_for(sm80 80 "/sm80/[^/]*$")
compile_for(every_gpu "80;90-real" "csrc/(cache/rows|fused/.*|decode/schedule/list_units|indexer/top_k|prefill/bitmask).cu$")
target_sources(_kernels PRIVATE ${sources})

foreach(target ${targets})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE csrc)
  target_include_directories(${target} SYSTEM PRIVATE "${CUTLASS_INCLUDE}" "${XLA_INCLUDE}" "${CUDAToolkit_ROOT}/include")
  target_compile_definitions(${target} PRIVATE JAX_MLA_JAXLIB_VERSION="${JAXLIB_VERSION}"
                                               $<$<BOOL:${JAX_MLA_ONE_SHAPE}>:JAX_MLA_ONE_SHAPE>)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endforeach()
# The static CUDA runtime stays private, whichever other copies the process holds.
target_link_options(_kernels PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS _kernels LIBRARY DESTINATION jax_mla/_core)
