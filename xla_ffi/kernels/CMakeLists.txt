# The built-in libraries, for a wheel. jax_ops/_native/builtin.py builds the same ones on first use.
# Each that builtins.json lists is made of the .cc files in the folder of its name, and cuda/NAME.cu.

# A library's files share most of their templates, so together they compile faster.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS builtins.json)
file(READ builtins.json builtins)
string(JSON count LENGTH "${builtins}")
foreach(number RANGE 1 ${count})
  math(EXPR index "${number} - 1")
  string(JSON name MEMBER "${builtins}" ${index})
  string(JSON gcc_flags GET "${builtins}" ${name} gcc_flags)
  separate_arguments(gcc_flags)
  add_library(${name}_options INTERFACE)
  target_compile_options(${name}_options INTERFACE
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:${gcc_flags}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-O1;--fmad=false>")

  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cc)
  set(cuda "")
  if(EXISTS "${PROJECT_SOURCE_DIR}/cuda/${name}.cu")
    set(cuda CUDA_SOURCES "${PROJECT_SOURCE_DIR}/cuda/${name}.cu")
  endif()
  jax_ops_add_library(${name} SOURCES ${sources} ${cuda} LINK ${name}_options
                      DESTINATION jax_ops/_kernels)
endforeach()
