// Loops over runs of elements whose dtype is known only at run time.
#pragma once

#include <cstdint>

namespace jo::bridge {

int64_t size_of(int32_t dtype);
bool is_half(int32_t dtype);

// Copies `count` elements. The dtypes are equal, or are float32 and a half type.
void convert(char* to, int32_t to_dtype, const char* from, int32_t from_dtype, int64_t count);

// Copies one element `count` times.
void repeat(char* to, const char* element, int64_t element_size, int64_t count);

// to[i] += from[i]
void add_elements(char* to, const char* from, int32_t dtype, int64_t count);

// to[0] += the sum of from[i]
void add_total(char* to, const char* from, int32_t dtype, int64_t count);

}  // namespace jo::bridge
