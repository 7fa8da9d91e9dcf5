// The OpenMP runtime that the process may already have, as it does beside PyTorch.
#pragma once

namespace sf::cpu {

// GNU's entry point for a parallel region, which LLVM's and Intel's runtimes export too, except on Windows.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Null if there is none, and in a forked child, where it would wait for ever on threads that the fork left behind.
OpenMpParallel loaded_openmp();

}  // namespace sf::cpu
