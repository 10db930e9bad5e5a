// jo::Vec, a portable SIMD vector. docs/math.md is the reference.
#pragma once

#include "jax_ops/half.h"
#include "jax_ops/simd/arithmetic.h"
#include "jax_ops/simd/convert.h"
#include "jax_ops/simd/memory.h"
#include "jax_ops/simd/shuffle.h"
#include "jax_ops/simd/vec.h"
