# find_package(jax_ops) provides:
#
#   jax_ops::headers    the C++ API, as an interface target
#
#   jax_ops_add_library(NAME SOURCES file... [CUDA_SOURCES file...] [LINK library...]
#                       [DESTINATION folder])
#
# The second builds libNAME.so and, on x86-64, libNAME.avx2.so and libNAME.avx512.so, as the
# targets NAME, NAME_avx2 and NAME_avx512. It installs them in DESTINATION, by default the prefix.
# JAX_OPS_VARIANTS chooses among the last two.
# With JAX_OPS_PORTABLE off it builds libNAME.so alone, as the best of those for this machine.

if(CMAKE_VERSION VERSION_LESS 3.20)
  set(jax_ops_FOUND FALSE)
  set(jax_ops_NOT_FOUND_MESSAGE "jax_ops needs CMake 3.20 or later.")
  return()
endif()
cmake_policy(VERSION 3.20...3.25)

set(JAX_OPS_CUDA AUTO CACHE STRING "Compile CUDA_SOURCES: AUTO (where nvcc is found), ON or OFF")
set_property(CACHE JAX_OPS_CUDA PROPERTY STRINGS AUTO ON OFF)
set(JAX_OPS_VARIANTS all CACHE STRING
    "The variants to build beside the baseline: all, native (this machine's best), avx2 or avx512")
set_property(CACHE JAX_OPS_VARIANTS PROPERTY STRINGS all native avx2 avx512)
option(JAX_OPS_PORTABLE "Build for every instruction set, and not this machine's alone" ON)

if(NOT TARGET jax_ops::headers)
  get_filename_component(_jax_ops_root "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
  if(IS_DIRECTORY "${_jax_ops_root}/xla_ffi/include")  # A checkout, as opposed to a wheel.
    string(APPEND _jax_ops_root "/xla_ffi")
  endif()
  add_library(jax_ops::headers INTERFACE IMPORTED)
  target_include_directories(jax_ops::headers INTERFACE "${_jax_ops_root}/include")
  target_compile_features(jax_ops::headers INTERFACE cxx_std_17)
  unset(_jax_ops_root)
endif()

# A macro, because enable_language does not work inside a function.
macro(jax_ops_add_library)
  set(_jax_ops_arguments "${ARGV}")
  set(_jax_ops_with_cuda FALSE)
  if("CUDA_SOURCES" IN_LIST _jax_ops_arguments)
    _jax_ops_find_cuda()
  endif()
  if(_jax_ops_with_cuda)
    enable_language(CUDA)
  endif()
  _jax_ops_add_library(${_jax_ops_with_cuda} ${_jax_ops_arguments})
endmacro()

# Sets _jax_ops_with_cuda, and the defaults that enable_language(CUDA) reads.
function(_jax_ops_find_cuda)
  string(TOUPPER "${JAX_OPS_CUDA}" mode)
  if(NOT mode MATCHES "^(AUTO|ON|TRUE|YES|1|OFF|FALSE|NO|0)$")
    message(FATAL_ERROR "JAX_OPS_CUDA is '${JAX_OPS_CUDA}'. Set it to AUTO, ON or OFF.")
  elseif(NOT mode)
    return()
  endif()

  if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
    # pip's toolkit lies beside an installed jax_ops, or else among the packages of the Python in use.
    find_package(Python QUIET COMPONENTS Interpreter)
    file(GLOB from_pip "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../nvidia/cu[0-9]*"
                       "${Python_SITELIB}/nvidia/cu[0-9]*")
    list(REVERSE from_pip)
    find_program(CMAKE_CUDA_COMPILER nvcc
      HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda ${from_pip} PATH_SUFFIXES bin)
    if(NOT CMAKE_CUDA_COMPILER AND mode STREQUAL "AUTO")
      message(STATUS "jax_ops: nvcc was not found, so CUDA_SOURCES are left out")
      return()
    elseif(NOT CMAKE_CUDA_COMPILER)
      message(FATAL_ERROR "JAX_OPS_CUDA is ON, but nvcc was not found. Set CUDACXX to its path.")
    endif()
  endif()

  # pip puts the runtime in lib, and its nvcc looks in lib64.
  set(nvcc "${CMAKE_CUDA_COMPILER}")
  if(NOT nvcc)
    set(nvcc "$ENV{CUDACXX}")
  endif()
  get_filename_component(runtime "${nvcc}/../../lib" ABSOLUTE)
  if(EXISTS "${runtime}/libcudart_static.a" AND NOT EXISTS "${runtime}64")
    set(CMAKE_CUDA_FLAGS_INIT "${CMAKE_CUDA_FLAGS_INIT} -L\"${runtime}\"" PARENT_SCOPE)
  endif()

  if(NOT CMAKE_CUDA_HOST_COMPILER AND "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}" PARENT_SCOPE)
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
    string(REPLACE "." "" archs "$ENV{JAX_OPS_CUDA_ARCHS}")
    string(REGEX MATCHALL "[0-9]+[af]?" archs "${archs}")
    if(NOT archs)
      set(archs 75 80 90)
    endif()
    list(SORT archs COMPARE NATURAL)
    list(POP_BACK archs newest)  # It alone comes with PTX, for later GPUs.
    list(TRANSFORM archs APPEND "-real")
    set(CMAKE_CUDA_ARCHITECTURES ${archs} ${newest} PARENT_SCOPE)
  endif()
  set(_jax_ops_with_cuda TRUE PARENT_SCOPE)
endfunction()

function(_jax_ops_add_library with_cuda name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "DESTINATION" "SOURCES;CUDA_SOURCES;LINK")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES)
    message(FATAL_ERROR "jax_ops_add_library(${name}): expected NAME SOURCES file... "
                        "[CUDA_SOURCES file...] [LINK library...] [DESTINATION folder]")
  endif()
  if(NOT DEFINED arg_DESTINATION)
    set(arg_DESTINATION .)
  endif()

  # CMake adds the rest of the flags in jax_ops/_build/host.py from target properties.
  set(flags -ftree-vectorize -fno-math-errno -fno-trapping-math -pthread)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags -fvect-cost-model=dynamic -funswitch-loops -fversion-loops-for-strides)
  else()
    list(APPEND flags -fno-omit-frame-pointer)
  endif()
  set(levels baseline)
  set(processor "${CMAKE_SYSTEM_PROCESSOR}")
  if(APPLE AND CMAKE_OSX_ARCHITECTURES)
    set(processor "${CMAKE_OSX_ARCHITECTURES}")
  endif()
  set(baseline_flags "")
  set(best baseline)
  if(processor MATCHES "^(x86_64|amd64|AMD64)$")
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
      message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is GCC ${CMAKE_CXX_COMPILER_VERSION}, but jax_ops "
                          "needs GCC 11 or later, or Clang. Set CXX to one.")
    endif()
    set(baseline_flags -march=x86-64-v2)
    set(avx2_flags -march=x86-64-v3)
    set(avx512_flags -march=x86-64-v4 -mprefer-vector-width=512)
    if(NOT JAX_OPS_PORTABLE)
      _jax_ops_find_best_level(best)
    elseif(JAX_OPS_VARIANTS STREQUAL "all")
      list(APPEND levels avx2 avx512)
    elseif(JAX_OPS_VARIANTS STREQUAL "native")
      _jax_ops_find_best_level(native)
      list(APPEND levels ${native})
      list(REMOVE_DUPLICATES levels)
    elseif(JAX_OPS_VARIANTS MATCHES "^(avx2|avx512)$")
      list(APPEND levels ${JAX_OPS_VARIANTS})
    else()
      message(FATAL_ERROR "JAX_OPS_VARIANTS is '${JAX_OPS_VARIANTS}'. "
                          "Set it to all, native, avx2 or avx512.")
    endif()
    # jo.load would prefer what an earlier build left.
    set(left_out avx2 avx512)
    list(REMOVE_ITEM left_out ${levels})
    foreach(level IN LISTS left_out)
      set(old lib${name}.${level}.so)
      file(REMOVE "${CMAKE_CURRENT_BINARY_DIR}/${old}")
      install(CODE
        "file(REMOVE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${arg_DESTINATION}/${old}\")")
    endforeach()
  endif()

  # With fast-math in CXXFLAGS, the link would add code that sets flush-to-zero for the process.
  set(link_flags -pthread -O2 -fno-fast-math -fno-unsafe-math-optimizations)
  if(NOT APPLE)
    list(APPEND link_flags LINKER:-Bsymbolic-functions)
    get_directory_property(folder_flags LINK_OPTIONS)
    if(NOT "${CMAKE_CXX_FLAGS} ${CMAKE_MODULE_LINKER_FLAGS} ${folder_flags}" MATCHES "-fsanitize=")
      list(APPEND link_flags LINKER:-z,defs)
    endif()
  endif()

  # Each file is in a library once. So nvcc takes the place of the host compiler for a file in both
  # lists, and compiles it for each variant, as it does for jo.load.
  set(targets "")
  set(sources "")
  set(cuda_sources "")
  if(with_cuda)
    foreach(source IN LISTS arg_CUDA_SOURCES)
      get_filename_component(source "${source}" ABSOLUTE)
      list(APPEND cuda_sources "${source}")
    endforeach()
  endif()
  foreach(source IN LISTS arg_SOURCES)
    get_filename_component(path "${source}" ABSOLUTE)
    if(path IN_LIST cuda_sources)
      list(REMOVE_ITEM cuda_sources "${path}")
      _jax_ops_for_nvcc(source ${name} "${path}")
    endif()
    list(APPEND sources "${source}")
  endforeach()

  # The linker keeps one copy of each inline function: the first. Code that all variants share is
  # therefore built for the baseline and linked last, so a variant keeps its own fast copies and
  # never gets one from above its level. It is an archive, since Ninja links loose objects first.
  if(cuda_sources)
    add_library(${name}_cuda STATIC)
    foreach(source IN LISTS cuda_sources)
      _jax_ops_for_nvcc(source ${name} "${source}")
      target_sources(${name}_cuda PRIVATE "${source}")
    endforeach()
    _jax_ops_configure_target(${name}_cuda ${with_cuda} "${flags};${baseline_flags}" "${arg_LINK}")
  endif()

  foreach(level IN LISTS levels)
    if(level STREQUAL "baseline")
      set(target ${name})
      set(suffix .so)
      set(level ${best})
    else()
      set(target ${name}_${level})
      set(suffix .${level}.so)
    endif()
    add_library(${target} MODULE ${sources})
    list(APPEND targets ${target})
    _jax_ops_configure_target(${target} ${with_cuda} "${flags};${${level}_flags}" "${arg_LINK}")
    set_target_properties(${target} PROPERTIES
      PREFIX lib OUTPUT_NAME ${name} SUFFIX ${suffix} LINKER_LANGUAGE CXX)
    target_link_options(${target} PRIVATE ${link_flags})
    if(cuda_sources)
      target_link_libraries(${target} PRIVATE
                            -Wl,--whole-archive ${name}_cuda -Wl,--no-whole-archive)
    endif()
    install(TARGETS ${target} LIBRARY DESTINATION "${arg_DESTINATION}")
  endforeach()
  # Last in this folder, since LINK may name a target that is defined further down.
  cmake_language(EVAL CODE "cmake_language(DEFER CALL _jax_ops_add_source_digest ${name}
    [==[${targets}]==] [==[${arg_SOURCES};${arg_CUDA_SOURCES}]==] [==[${arg_LINK}]==])")
endfunction()

# Puts a digest of the sources into each variant, by which an exported program accepts a rebuild.
# Without Python there is none, and the library serves only programs exported with this very build.
function(_jax_ops_add_source_digest name targets sources libraries)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter)
  set(root "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/..")
  set(script "${root}/_base/source_digest.py")
  if(NOT EXISTS "${script}")  # A checkout.
    set(script "${root}/jax_ops/_base/source_digest.py")
  endif()
  if(NOT Python_FOUND OR NOT EXISTS "${script}")
    return()
  endif()

  set(output "${CMAKE_CURRENT_BINARY_DIR}/${name}_digest.cc")
  set(step "${CMAKE_CURRENT_BINARY_DIR}/${name}_digest$<CONFIG>.cmake")
  add_custom_target(${name}_digest COMMAND "${CMAKE_COMMAND}" -P "${step}" BYPRODUCTS "${output}"
                    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" VERBATIM)
  set_source_files_properties("${output}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  foreach(target IN LISTS targets)
    target_sources(${target} PRIVATE "${output}")
    add_dependencies(${target} ${name}_digest)
  endforeach()

  separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
  foreach(library IN LISTS libraries)
    if(TARGET "${library}")
      get_target_property(type ${library} TYPE)
      get_target_property(imported ${library} IMPORTED)
      if(imported)
        list(APPEND flags "-l${library}")
      elseif(type STREQUAL "OBJECT_LIBRARY")
        list(APPEND flags "$<TARGET_OBJECTS:${library}>")
      elseif(NOT type STREQUAL "INTERFACE_LIBRARY")
        list(APPEND flags "$<TARGET_FILE:${library}>")
      endif()
      add_dependencies(${name}_digest ${library})
    elseif(library MATCHES "^[-/]")
      list(APPEND flags "${library}")
    else()
      list(APPEND flags "-l${library}")
    endif()
  endforeach()
  # Only file(GENERATE) can evaluate flags that depend on the language.
  file(GENERATE OUTPUT "${step}" CONTENT "
    set(folders [==[$<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>]==])
    set(macros [==[$<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>]==])
    set(words [==[${sources};--;${flags};$<TARGET_PROPERTY:${name},COMPILE_OPTIONS>]==])
    list(TRANSFORM folders PREPEND -I)
    list(TRANSFORM macros PREPEND -D)
    execute_process(COMMAND [==[${Python_EXECUTABLE}]==] -I [==[${script}]==] [==[${output}]==]
                    \${words} \${folders} \${macros} COMMAND_ERROR_IS_FATAL ANY)"
    CONDITION "$<COMPILE_LANGUAGE:CXX>" TARGET ${name})
endfunction()

function(_jax_ops_find_best_level result)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -xc++ /dev/null
                  OUTPUT_VARIABLE macros ERROR_QUIET)
  set(${result} baseline PARENT_SCOPE)
  if(macros MATCHES "__AVX512VL__")
    set(${result} avx512 PARENT_SCOPE)
  elseif(macros MATCHES "__AVX2__")
    set(${result} avx2 PARENT_SCOPE)
  endif()
endfunction()

# A file has one language in a folder, so a C++ file reaches nvcc through a stub.
function(_jax_ops_for_nvcc result name path)
  set(source "${path}")
  if(NOT path MATCHES "\\.(cu|cuh|h|hpp)$")
    file(RELATIVE_PATH stub "${CMAKE_CURRENT_SOURCE_DIR}" "${path}")
    string(MAKE_C_IDENTIFIER "${stub}" stub)
    set(source "${CMAKE_CURRENT_BINARY_DIR}/${name}_cuda/${stub}.cu")
    file(CONFIGURE OUTPUT "${source}" CONTENT "#include \"@path@\"\n" @ONLY)
  endif()
  set(${result} "${source}" PARENT_SCOPE)
endfunction()

function(_jax_ops_configure_target target with_cuda host_flags libraries)
  list(FILTER host_flags EXCLUDE REGEX "^$")
  set(nvcc_flags ${host_flags})
  list(TRANSFORM nvcc_flags PREPEND -Xcompiler=)
  list(APPEND nvcc_flags
       --expt-relaxed-constexpr --extended-lambda -Werror=cross-execution-space-call)
  target_compile_options(${target} PRIVATE
    "$<$<NOT:$<CONFIG:Debug>>:$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=>-O2>"
    "$<IF:$<COMPILE_LANGUAGE:CUDA>,${nvcc_flags},${host_flags}>")
  if(with_cuda)
    target_compile_features(${target} PRIVATE cuda_std_17)
    target_compile_definitions(${target} PRIVATE JAX_OPS_WITH_CUDA=1)
  endif()
  target_link_libraries(${target} PRIVATE jax_ops::headers ${libraries})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    C_VISIBILITY_PRESET hidden
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    CXX_EXTENSIONS OFF
    CUDA_RUNTIME_LIBRARY Static)
endfunction()
