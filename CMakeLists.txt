cmake_minimum_required(VERSION 3.20)
project(jax_ops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind CONFIG REQUIRED)
if(NOT XLA_INCLUDE_DIR)
  ask_python(XLA_INCLUDE_DIR
             "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0] + '/include')")
endif()

file(GLOB bridge_sources CONFIGURE_DEPENDS xla_ffi/bridge/*.cc)
nanobind_add_module(_bridge NOMINSIZE ${bridge_sources})
target_include_directories(_bridge PRIVATE xla_ffi/include)
target_include_directories(_bridge SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_compile_options(_bridge PRIVATE -Wall)
target_link_libraries(_bridge PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _bridge LIBRARY DESTINATION jax_ops)

# These halve the time of a first build. No native kernel's call passes through nanobind.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(nanobind-static PRIVATE -O1)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)  # ccache does not keep what uses a precompiled header.
  target_precompile_headers(_bridge PRIVATE <algorithm> <cmath> <complex> <condition_variable>
    <functional> <map> <memory> <mutex> <stdexcept> <string> <vector>)
endif()

# An editable install reads the rest from the checkout, and compiles built-in ops on first use.
if(SKBUILD_STATE STREQUAL "editable")
  return()
endif()

install(DIRECTORY xla_ffi/include cmake DESTINATION jax_ops)
install(DIRECTORY cuda DESTINATION jax_ops/_sources)
install(DIRECTORY xla_ffi/kernels DESTINATION jax_ops/_sources/xla_ffi)

option(JAX_OPS_BUILTINS "Compile the built-in ops now, so that using them needs no compiler" ON)
if(JAX_OPS_BUILTINS)
  # Most wheels are made to be installed at once, so by default they hold what this machine uses,
  # and a baseline for every other.
  set(JAX_OPS_VARIANTS native CACHE STRING "The variants to build beside the baseline")
  find_program(NVIDIA_SMI nvidia-smi)
  if(NOT NVIDIA_SMI)
    set(JAX_OPS_CUDA OFF CACHE STRING "Compile the CUDA kernels: AUTO, ON or OFF")
  endif()
  # The built-in ops are ordinary op libraries, made with the package that users get.
  find_package(jax_ops CONFIG REQUIRED PATHS "${PROJECT_SOURCE_DIR}/cmake" NO_DEFAULT_PATH)
  add_subdirectory(xla_ffi/kernels)
endif()
