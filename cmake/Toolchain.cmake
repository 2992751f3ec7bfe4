# Finds nvcc and the headers in the build's Python packages, and enables CUDA with them.
# Sets CUDAToolkit_ROOT, CUTLASS_INCLUDE, XLA_INCLUDE, JAXLIB_VERSION and nanobind_ROOT.

function(python_value variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import distribution; print(${expression})"
    OUTPUT_VARIABLE value OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${value}" PARENT_SCOPE)
endfunction()

# glibc 2.42 and later declare rsqrt and rsqrtf as noexcept, which clashes with CUDA 13.0's declarations. This mends a
# copy of the header. Its neighbours are copied with it, since they look for it beside themselves first.
function(copy_cuda_headers_for_glibc folder)
  set(original "${CUDAToolkit_ROOT}/include")
  file(GLOB headers "${original}/*.h" "${original}/*.hpp")
  file(COPY ${headers} "${original}/crt" DESTINATION "${folder}" NO_SOURCE_PERMISSIONS
       REGEX "crt/math_functions\\.h$" EXCLUDE)
  file(READ "${original}/crt/math_functions.h" text)
  string(REGEX REPLACE "( rsqrtf?\\((double|float) x\\));" "\\1 noexcept;" text "${text}")
  # By way of a second file, so that an unchanged header keeps its time and nothing is compiled again.
  file(WRITE "${folder}/mended" "${text}")
  file(COPY_FILE "${folder}/mended" "${folder}/crt/math_functions.h" ONLY_IF_DIFFERENT)
endfunction()

# CMake would bury nvcc's refusal in pages of output.
function(check_host_compiler compiler)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" -ccbin "${compiler}" -std=c++20 -E -x cu /dev/null
                  OUTPUT_QUIET ERROR_VARIABLE complaints)
  if(complaints MATCHES "unsupported (GNU|clang) version|c\\+\\+20 flag is not supported")
    message(FATAL_ERROR
      "nvcc 13.0 refuses the C++ compiler ${compiler}: it takes gcc 10 to 15. Install one of those, and name it:\n"
      "  CXX=g++-15 pip install .\n"
      "Or install the portable path alone, with nothing to compile:\n"
      "  JAX_MLA_CUDA=0 pip install .\n")
  endif()
endfunction()

python_value(CUDAToolkit_ROOT "distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13')")
python_value(CUTLASS_INCLUDE "distribution('nvidia-cutlass').locate_file('cutlass_library/source/include')")
python_value(XLA_INCLUDE "distribution('jaxlib').locate_file('jaxlib/include')")
python_value(JAXLIB_VERSION "distribution('jaxlib').version")
python_value(nanobind_ROOT "distribution('nanobind').locate_file('nanobind/cmake')")
set(CMAKE_CUDA_COMPILER "${CUDAToolkit_ROOT}/bin/nvcc")

# Left alone, nvcc takes the gcc on the PATH, whatever CXX says.
if(DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
elseif(NOT CMAKE_CUDA_HOST_COMPILER AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_CXX_COMPILER_ARG1)
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
elseif(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER g++)
endif()
check_host_compiler("${CMAKE_CUDA_HOST_COMPILER}")

# With an older glibc, the mended declarations would clash with the header's own later ones.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#include <math.h>\nint main() { return rsqrt(1.0); }" LIBC_HAS_RSQRT)
if(LIBC_HAS_RSQRT)
  copy_cuda_headers_for_glibc("${CMAKE_CURRENT_BINARY_DIR}/cuda_include")
  string(APPEND CMAKE_CUDA_FLAGS " \"-I${CMAKE_CURRENT_BINARY_DIR}/cuda_include\"")
endif()
string(APPEND CMAKE_CUDA_FLAGS " -L${CUDAToolkit_ROOT}/lib")
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
