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
SF_HOST_DEVICE int64_t clamped(int64_t value, int64_t low, int64_t high) {
  const int64_t raised = value < low ? low : value;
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
  int64_t index;   // its row in the states
  int64_t item;    // its batch item
  int64_t begin;   // its first token there
  int64_t length;  // may be 0
  bool spare;      // stands for the tokens after the last packed sequence, and has no states
};

struct Span {
  Sequence sequence;
  int64_t origin;  // the window's start, counted from the sequence's: negative if the sequence starts inside it
  int64_t first;   // the span is `count` tokens of the sequence from this one
  int count;       // may be 0
};

struct Spans {
  IndexList boundaries;  // cu_seqlens. Whatever it holds, spans stay inside the tensors.
  int64_t sequences = 0;
  int64_t length = 0;
  int size = 0;
  uint32_t windows = 0;  // per batch item
  int64_t count = 0;     // under 2^31

  SF_HOST_DEVICE Sequence sequence(int64_t index) const {
    if (!boundaries) return {.index = index, .item = index, .begin = 0, .length = length, .spare = false};
    const bool spare = index == sequences;
    const int64_t begin = index == 0 ? 0 : boundary(index);
    const int64_t end = spare ? length : clamped(boundaries[index + 1], begin, length);
    return {.index = index, .item = 0, .begin = begin, .length = end - begin, .spare = spare};
  }

  SF_HOST_DEVICE uint32_t item_of(uint32_t span) const { return boundaries ? 0 : span / windows; }

  // `shift` moves every window back by that many tokens, with which a kernel aligns them to memory.
  SF_HOST_DEVICE Span locate(uint32_t span, int shift = 0) const {
    const uint32_t index = boundaries ? bisect(span, shift) : item_of(span);
    const int64_t window = span - (boundaries ? index : index * windows);
    const Sequence found = sequence(index);
    const int64_t origin = window * size - shift - found.begin;
    const int64_t first = origin < 0 ? 0 : origin;
    const int64_t tokens = clamped(origin + size, 0, found.length) - clamped(origin, 0, found.length);
    return {.sequence = found, .origin = origin, .first = first, .count = static_cast<int>(tokens)};
  }

 private:
  SF_HOST_DEVICE int64_t boundary(int64_t index) const { return clamped(boundaries[index], 0, length); }

  // The last sequence whose first span is at or before this one.
  SF_HOST_DEVICE uint32_t bisect(uint32_t span, int shift) const {
    uint32_t low = 0;
    auto high = static_cast<uint32_t>(sequences);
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
