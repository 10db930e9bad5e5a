# The hot loops are vectorised by hand, so copies of the others would only slow the build.
add_library(products_options INTERFACE)
target_compile_options(products_options INTERFACE
  "$<$<CXX_COMPILER_ID:GNU>:-fno-unswitch-loops;-fno-version-loops-for-strides;-fvect-cost-model=cheap>")

# The files share most of their templates, so together they compile faster.
set(CMAKE_UNITY_BUILD ON)

jax_ops_add_library(products
  SOURCES attention.cc cross_entropy.cc gemm.cc linear.cc tile.cc
  LINK products_options
  DESTINATION jax_ops/_kernels)
