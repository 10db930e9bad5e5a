jax_ops_add_library(rows SOURCES rows.cc DESTINATION jax_ops/_kernels)
