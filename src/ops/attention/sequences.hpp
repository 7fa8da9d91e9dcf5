// Where each sequence's queries and keys lie, for host and device code alike. Whatever the index tensors hold, every
// answer lies inside q, k and v. Int is as in band.hpp.
#pragma once

#include <cstdint>

#include "core/integer.hpp"

namespace sf {

// An int32 or int64 tensor of one or two axes.
struct IndexTable {
  const void* data;  // null: left out
  int64_t strides[2];
  int64_t is_int64;

  SF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // The value, brought into [least, most].
  template <class Int>
  SF_HOST_DEVICE Int read(Int least, Int most, int64_t row, int64_t column = 0) const {
    const int64_t offset = row * strides[0] + column * strides[1];
    const int64_t value =
        is_int64 ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
    return value < least ? least : value > most ? most : static_cast<Int>(value);
  }
};

// Rows [first, first + length) of one batch item.
template <class Int>
struct RowSpan {
  Int batch;
  Int first;
  Int length;

  SF_HOST_DEVICE Int end() const { return first + length; }
};

// The queries' side of a call, or the keys'.
template <class Int>
struct Side {
  IndexTable bounds;  // cu_seqlens
  IndexTable starts;
  IndexTable ends;
  IndexTable items;  // cache_rows
  Int batch;
  Int rows;  // of a batch item, or of the slot that a row of the page table makes up

  // Whether some rows may belong to no sequence, or sequences differ in length.
  SF_HOST_DEVICE bool ragged() const { return bounds || starts || ends; }

  SF_HOST_DEVICE RowSpan<Int> slot(Int sequence) const {
    if (!bounds) return {items ? items.read<Int>(0, batch - 1, sequence) : sequence, 0, rows};
    const Int first = bounds.read<Int>(0, rows, sequence);
    return {0, first, bounds.read<Int>(first, rows, sequence + 1) - first};
  }

  // The rows of its slot that the sequence uses.
  SF_HOST_DEVICE RowSpan<Int> used(Int sequence) const {
    const RowSpan<Int> all = slot(sequence);
    const Int end = ends ? ends.read<Int>(0, all.length, sequence) : all.length;
    const Int start = starts ? starts.read<Int>(0, end, sequence) : 0;
    return {all.batch, all.first + start, end - start};
  }
};

// With a table, row r of a sequence's slot is row r % size of batch item page(sequence, r / size).
template <class Int>
struct Pages {
  IndexTable table;
  Int size;
  Int count;  // the batch items of k and v

  SF_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(table); }
  SF_HOST_DEVICE Int page(Int sequence, Int index) const { return table.read<Int>(0, count - 1, sequence, index); }
};

template <class Int>
struct Sequences {
  Side<Int> queries;
  Side<Int> keys;
  Pages<Int> pages;
  Int count;
};

}  // namespace sf
