// Loads a kernel's device code ahead of its first launch.
//
// CUDA loads code when it is first used, and may wait for all of the GPU's work to do so. In the
// middle of a program that work can be a collective, which waits for another GPU, whose thread
// waits for the loader's lock.
#pragma once

#include "registry.h"

namespace jo::bridge {

// Does nothing the second time for the stream's GPU. Throws if the GPU cannot run the code.
void load_kernel(const Kernel& kernel, void* stream);

}  // namespace jo::bridge
