// What back ends hand to the entry points, and what they get back at launch.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>

#include "core/integer.hpp"

namespace sf {

inline constexpr size_t kWorkspaceAlignment = 256;

// A typed part of the workspace, reserved by a plan and resolved at launch.
template <class T>
struct Scratch {
  size_t offset = 0;
};

// Each back end's plan derives from this and adds its tile choices.
struct Plan {
  std::string kernel;
  const char* reason = "";  // why a slower kernel than the device's best was chosen, if one was
  size_t workspace_bytes = 0;
  int64_t checkpoint_elements = 0;  // floats that a forward pass leaves for its backward pass

  template <class T>
  Scratch<T> reserve(std::integral auto count) {
    const Scratch<T> part{workspace_bytes};
    workspace_bytes += round_up(static_cast<size_t>(count) * sizeof(T), kWorkspaceAlignment);
    return part;
  }
};

// The caller's stream and workspace. The workspace is aligned, large enough for the plan, and holds anything.
struct Resources {
  void* stream = nullptr;
  std::byte* workspace = nullptr;

  template <class T>
  T* operator[](Scratch<T> part) const {
    return reinterpret_cast<T*>(workspace + part.offset);
  }
};

}  // namespace sf
