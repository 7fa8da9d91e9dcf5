// Cuts a batch into the pieces that back ends share out, on the host or on a GPU.
//
// The time axis is divided into windows of `size` tokens, and a span is the part of one window that lies in one
// sequence. Packed sequence i starts in window w; numbering its first span w + i leaves room for all of them, empty
// ones too, so a span is found by bisecting cu_seqlens itself and the host never needs its values.
#pragma once

#include <cstdint>

#include "core/integer.hpp"

namespace sf::conv {

// By value, because the references that std::clamp takes can push a GPU kernel's variables out of registers.
template <class Int>
SF_HOST_DEVICE Int clamped(Int value, Int low, Int high) {
  const Int raised = value < low ? low : value;
  return raised > high ? high : raised;
}

// An int32 or int64 vector, or none.
struct IndexList {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  SF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  SF_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride] : static_cast<const int32_t*>(data)[i * stride];
  }
};

struct Sequence {
  uint32_t index;  // its row in the states
  uint32_t item;   // its batch item
  int begin;       // its first token there
  int length;      // may be 0
  bool spare;      // stands for the tokens after the last packed sequence, and has no states
};

struct Span {
  Sequence sequence;
  int origin;  // the window's start, counted from the sequence's: negative if the sequence starts inside it
  int first;   // the span is `count` tokens of the sequence from this one
  int count;   // may be 0
};

struct Spans {
  IndexList boundaries;  // cu_seqlens. Whatever it holds, spans stay inside the tensors.
  uint32_t sequences = 0;
  int length = 0;
  int size = 0;
  uint32_t per_item = 0;
  uint32_t count = 0;  // under 2^31

  SF_HOST_DEVICE Sequence sequence(uint32_t index) const {
    if (!boundaries) return {.index = index, .item = index, .begin = 0, .length = length, .spare = false};
    const bool spare = index == sequences;
    const int begin = index == 0 ? 0 : boundary(index);
    const int end = spare ? length : clamped(boundary(index + 1), begin, length);
    return {.index = index, .item = 0, .begin = begin, .length = end - begin, .spare = spare};
  }

  Span locate(uint32_t span) const { return locate(span, span / per_item, 0); }

  // For a GPU, which has a faster way to `item`, span / per_item. `shift` moves every window back by that many tokens,
  // with which a kernel aligns them to memory.
  SF_HOST_DEVICE Span locate(uint32_t span, uint32_t item, int shift) const {
    const uint32_t index = boundaries ? bisect(span, shift) : item;
    const auto window = static_cast<int>(span - (boundaries ? index : item * per_item));
    const Sequence found = sequence(index);
    const int origin = window * size - shift - found.begin;
    const int first = clamped(origin, 0, found.length);
    return {
        .sequence = found, .origin = origin, .first = first, .count = clamped(origin + size, 0, found.length) - first};
  }

 private:
  SF_HOST_DEVICE int boundary(uint32_t index) const {
    return static_cast<int>(clamped<int64_t>(boundaries[index], 0, length));
  }

  // The last sequence whose first span is at or before this one.
  SF_HOST_DEVICE uint32_t bisect(uint32_t span, int shift) const {
    uint32_t low = 0;
    uint32_t high = sequences;
    while (low < high) {
      const uint32_t middle = (low + high + 1) / 2;
      if (boundary(middle) + shift < (int64_t{span} - middle + 1) * size) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace sf::conv
