// Runs an op's kernel from inside a generated one.
#pragma once

#include <jax_ops/abi.h>

namespace jo::bridge {

// JoHost's `call_op`.
int call_op(const JoCall* call, const JoCallee* callee, void* const* data,
            const int64_t* counts) noexcept;

}  // namespace jo::bridge
