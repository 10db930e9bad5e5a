# The hot loops are vectorised by hand, so copies of them would only slow the build.
add_library(rows_options INTERFACE)
target_compile_options(rows_options INTERFACE
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-unswitch-loops;-fno-version-loops-for-strides;-fno-tree-vectorize>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-O1>")

jax_ops_add_library(rows
  SOURCES rows.cc
  CUDA_SOURCES "${PROJECT_SOURCE_DIR}/cuda/rows.cu"
  LINK rows_options
  DESTINATION jax_ops/_kernels)
