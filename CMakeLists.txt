cmake_minimum_required(VERSION 3.26)
project(jax_mla LANGUAGES CXX)

option(JAX_MLA_ONE_SHAPE "Build only DeepSeek V3's dims, without fp16, for short tuning rounds" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

function(python_value variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import distribution; print(${expression})"
    OUTPUT_VARIABLE value OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${value}" PARENT_SCOPE)
endfunction()

python_value(CUDAToolkit_ROOT "distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13')")
python_value(CUTLASS_INCLUDE "distribution('nvidia-cutlass').locate_file('cutlass_library/source/include')")
python_value(XLA_INCLUDE "distribution('jaxlib').locate_file('jaxlib/include')")
python_value(JAXLIB_VERSION "distribution('jaxlib').version")
python_value(nanobind_ROOT "distribution('nanobind').locate_file('nanobind/cmake')")

set(CMAKE_CUDA_COMPILER "${CUDAToolkit_ROOT}/bin/nvcc")
string(APPEND CMAKE_CUDA_FLAGS " -L${CUDAToolkit_ROOT}/lib")
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)

find_package(nanobind CONFIG REQUIRED)
file(GLOB SOURCES CONFIGURE_DEPENDS csrc/*/*.cc csrc/*/*.cu)
# These serve every GPU from Ampere on: as machine code for 8.x, and as PTX for the driver to compile on others.
file(GLOB AMPERE_SOURCES CONFIGURE_DEPENDS csrc/latent/ampere_*.cu)
list(REMOVE_ITEM SOURCES ${AMPERE_SOURCES} "${CMAKE_CURRENT_SOURCE_DIR}/csrc/latent/list_units.cu")
# Otherwise ptxas scales a whole accumulator before it rounds any of it, and spills after every segment.
set_source_files_properties(csrc/latent/wide_invariant.cu csrc/latent/wide_sparse_invariant.cu
                            PROPERTIES COMPILE_OPTIONS -Xptxas=--register-usage-level=0)
add_library(ampere OBJECT ${AMPERE_SOURCES})
add_library(list_units OBJECT csrc/latent/list_units.cu)
set_target_properties(ampere PROPERTIES CUDA_ARCHITECTURES 80)
set_target_properties(list_units PROPERTIES CUDA_ARCHITECTURES "80;90-real")
nanobind_add_module(_kernels STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${SOURCES})
target_link_libraries(_kernels PRIVATE ampere list_units)
foreach(target _kernels ampere list_units)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE csrc)
  target_include_directories(${target} SYSTEM PRIVATE "${CUTLASS_INCLUDE}" "${XLA_INCLUDE}" "${CUDAToolkit_ROOT}/include")
  target_compile_definitions(${target} PRIVATE JAX_MLA_JAXLIB_VERSION="${JAXLIB_VERSION}"
                                               $<$<BOOL:${JAX_MLA_ONE_SHAPE}>:JAX_MLA_ONE_SHAPE>)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endforeach()
# The static CUDA runtime stays private, whichever other copies the process holds.
target_link_options(_kernels PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS _kernels LIBRARY DESTINATION jax_mla/_cuda)
