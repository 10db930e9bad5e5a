jax_ops_add_library(products
  SOURCES attention.cc cross_entropy.cc gemm.cc linear.cc
  DESTINATION jax_ops/_kernels)
