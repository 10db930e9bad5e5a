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

# The built-in ops are ordinary op libraries, made with the package that users get.
find_package(jax_ops CONFIG REQUIRED PATHS "${PROJECT_SOURCE_DIR}/cmake" NO_DEFAULT_PATH)
file(GLOB builtin_lists CONFIGURE_DEPENDS xla_ffi/kernels/*/CMakeLists.txt)
foreach(list IN LISTS builtin_lists)
  get_filename_component(folder "${list}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()

install(TARGETS _bridge LIBRARY DESTINATION jax_ops)
install(DIRECTORY xla_ffi/include cmake DESTINATION jax_ops)
