jax_ops_add_library(sparse
  SOURCES library.cc
  CUDA_SOURCES ${PROJECT_SOURCE_DIR}/cuda/sparse.cu
  DESTINATION jax_ops/_kernels)
