// What happens to a warp's scores between the two products, in either pass.
#pragma once

#include "cuda/attention/portable/params.hpp"
#include "cuda/attention/portable/tiles.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace sf::cuda::attention::portable {

// One sequence: its band, and where its used rows lie.
struct Sequence {
  int index;
  RowSpan<int> queries;
  RowSpan<int> keys;

  __device__ __forceinline__ Sequence(const Scoring& scoring, int sequence)
      : index(sequence),
        queries(scoring.sequences.queries.used(sequence)),
        keys(scoring.sequences.keys.used(sequence)) {}

  __device__ __forceinline__ Band<int> band(const Scoring& scoring) const {
    return {scoring.reach, queries.length, keys.length};
  }
};

// The band as seen from the queries or, if kFromKeys, from the keys.
template <bool kFromKeys>
struct Sight {
  Band<int> band;

  __device__ __forceinline__ Range rows() const { return {0, kFromKeys ? band.keys : band.queries}; }

  // What a row sees. One outside the sequence sees nothing.
  __device__ __forceinline__ Range of(int row) const { return rows().holds(row) ? between(row, row) : Range{}; }

  __device__ __forceinline__ Range of_any(Range some) const {
    some = some & rows();
    return some.empty() ? Range{} : between(some.begin, some.end - 1);
  }

  __device__ __forceinline__ Range of_all(Range some) const {
    return rows().holds(some) ? between(some.end - 1, some.begin) : Range{};
  }

 private:
  __device__ __forceinline__ Range between(int from, int to) const {
    if constexpr (kFromKeys) return {band.query_begin(from), band.query_end(to)};
    return {band.key_begin(from), band.key_end(to)};
  }
};

struct Step {
  int index;    // -1: there are no more
  bool masked;  // the mask may hide some of its scores

  __device__ __forceinline__ explicit operator bool() const { return index >= 0; }
};

// A block's steps along the other axis, from the last to the first, less those that a summary shows to be hidden.
template <bool kMaySkip>
class Steps {
 public:
  __device__ __forceinline__ explicit Steps(Range indices) : left_(indices) {}

  // look_up(index) gives a step's Summary flags. The lanes look up 32 steps at a time.
  template <class LookUp>
  __device__ __forceinline__ Step next(const LookUp& look_up) {
    if constexpr (kMaySkip) {
      while (seen_ == 0) {
        if (left_.empty()) return {-1, false};
        left_.end -= 32;
        const int index = left_.end + static_cast<int>(ptx::fresh_thread_index() % 32);
        const uint32_t flags = index >= left_.begin ? look_up(index) : 0;
        seen_ = __ballot_sync(kWholeWarp, flags & Summary::kSomeSeen);
        masked_ = __ballot_sync(kWholeWarp, flags & Summary::kSomeMasked);
      }
      const int bit = 31 - __clz(static_cast<int>(seen_));
      seen_ ^= 1U << bit;
      return {left_.end + bit, (masked_ >> bit & 1) != 0};
    } else {
      return {--left_.end >= left_.begin ? left_.end : -1, false};
    }
  }

 private:
  Range left_;  // not yet looked up
  uint32_t seen_ = 0;
  uint32_t masked_ = 0;
};

template <int kQueries, int kKeys>
__device__ __forceinline__ uint32_t summary_flags(const Scoring& scoring, const Sequence& sequence, int head,
                                                  int first_query, int first_key) {
  if (scoring.summary.cells == nullptr) return Summary::kSomeSeen;
  const Range queries = Range{first_query, first_query + kQueries} & Range{0, sequence.queries.length};
  const Range keys = Range{first_key, first_key + kKeys} & Range{0, sequence.keys.length};
  return scoring.summary.over<kQueries, kKeys>(sequence.queries.batch, head, queries + sequence.queries.first,
                                               keys + sequence.keys.first);
}

// A sequence's first entry in a mask, a bias or its gradient.
template <class Element>
__device__ __forceinline__ Element* first_entry(const Operand<4>& tensor, const Sequence& sequence, int head) {
  return static_cast<Element*>(tensor.data) + sequence.queries.batch * tensor.strides[0] + head * tensor.strides[1] +
         sequence.queries.first * tensor.strides[2] + sequence.keys.first * tensor.strides[3];
}

// The place of a warp's tile of scores, whose rows are queries or, if kTransposed, keys.
template <HalfWidth T, int kRows, int kColumns, bool kTransposed>
struct ScorePlace {
  using Scores = WarpTile<kRows, kColumns>;

  const Scoring& scoring;
  const Sequence sequence;
  int head;
  int first_row;  // counted from the sequence's first used one, and so maybe negative
  int first_column;

  // Sets the scores outside the band to -inf.
  __device__ __forceinline__ void hide(Scores& scores) const {
    const Sight<kTransposed> sight{sequence.band(scoring)};
    const Corner corner = own_corner();
    Range seen[Scores::kOwnRows];
#pragma unroll
    for (int own = 0; own < Scores::kOwnRows; ++own) seen[own] = sight.of(corner.row + 8 * own) + -corner.column;
    scores.for_each([&](float& score, int own, int at) { score = seen[own].holds(at) ? score : -kInfinity; });
  }

  __device__ __forceinline__ void mask(Scores& scores) const {
    gather<uint8_t>(scoring.mask, scores, [](float& score, uint8_t seen) { score = seen ? score : -kInfinity; });
  }

  // Turns dot products into scores.
  __device__ __forceinline__ void scale(Scores& scores) const {
    if (scoring.softcap == 0) {
      scores.for_each([&](float& score, int, int) { score *= scoring.scale; });
      return;
    }
    scores.for_each([&](float& score, int, int) { score = ptx::tanh(score * scoring.softcap_rate) * scoring.softcap; });
  }

  __device__ __forceinline__ void add_alibi(Scores& scores) const {
    const Operand<2>& slopes = scoring.slopes;
    if (slopes.data == nullptr) return;
    const float slope =
        static_cast<const float*>(slopes.data)[sequence.index * slopes.strides[0] + head * slopes.strides[1]];
    const int shift = sequence.band(scoring).position(0);
    const Corner corner = own_corner();
    const auto distance = static_cast<float>(corner.row - corner.column + (kTransposed ? -shift : shift));
    scores.for_each([&](float& score, int own, int at) {
      score = fmaf(-slope, fabsf(distance + static_cast<float>(8 * own - at)), score);
    });
  }

  // For any strides, an element at a time.
  __device__ __forceinline__ void add_bias(Scores& scores) const {
    if (scoring.bias.type == FloatType::kFloat32) {
      gather<float>(scoring.bias, scores, [](float& score, float bias) { score += bias; });
    } else {
      gather<uint16_t>(scoring.bias, scores, [](float& score, uint16_t bias) { score += ptx::to_float(T{bias}); });
    }
  }

  // With Scoring::stages_bias, the bias comes through a slot of shared memory that is the warp's own. `first` is the
  // head's first_entry().
  __device__ __forceinline__ void request_bias(const uint16_t* first, std::byte* slot) const {
    const uint32_t lane = ptx::fresh_thread_index() % 32;
    const int query = first_query() + static_cast<int>(lane / kChunks);
    const int key = first_key() + static_cast<int>(lane % kChunks * 8);
    const int queries = key < sequence.keys.length ? sequence.queries.length : 0;
#pragma unroll
    for (int down = 0; down < kQueries; down += 32 / kChunks) {
      ptx::copy_async<16>(slot + slot_offset(lane / kChunks + down, lane % kChunks),
                          first + key + static_cast<uint32_t>(query + down) * scoring.bias.strides[2],
                          query + down < queries);
    }
  }

  __device__ __forceinline__ void prefetch_bias(const uint16_t* first) const {
    const int query = first_query() + static_cast<int>(ptx::fresh_thread_index() % kQueries);
    if (query < sequence.queries.length && first_key() < sequence.keys.length) {
      ptx::prefetch_to_l2(first + first_key() + query * scoring.bias.strides[2]);
    }
  }

  __device__ __forceinline__ void add_bias(Scores& scores, const std::byte* slot) const {
    const int down = ptx::lane() / 8 % 2;
    const int across = ptx::lane() / 16;
    PackedTile<T, kRows, kColumns> packed;
    packed.for_each_block([&](uint32_t(&pairs)[4], int strip, int step) {
      const int query = (kTransposed ? 16 * step + 8 * across : 16 * strip + 8 * down) + ptx::lane() % 8;
      const int chunk = kTransposed ? 2 * strip + down : 2 * step + across;
      ptx::load_matrices<kTransposed>(pairs, ptx::shared_address(slot) + slot_offset(query, chunk));
    });
    Scores bias;
    packed.unpack(bias);
    scores.for_each([&](float& score, int own, int at) { score += bias.at(own, at); });
  }

  // Calls visit(value, whether dropout keeps it).
  template <class Visit>
  __device__ __forceinline__ void draw(Scores& scores, const Visit& visit) const {
    const Corner corner = own_corner();
    const DropoutDraw draw(scoring.dropout, int64_t{sequence.index} * scoring.heads + head);
    scores.for_each([&](float& value, int own, int at) {
      const int query = kTransposed ? corner.column + at : corner.row + 8 * own;
      const int key = kTransposed ? corner.row + 8 * own : corner.column + at;
      visit(value, draw.keeps(draw.query_word(query), draw.key_word(key)));
    });
  }

 private:
  static constexpr int kQueries = kTransposed ? kColumns : kRows;
  static constexpr int kChunks = (kTransposed ? kRows : kColumns) / 8;  // of a query's keys

  struct Corner {
    int row, column;
  };

  // The lane's first score. It is worked out anew, so that an option holds no registers while it is not at work.
  __device__ __forceinline__ Corner own_corner() const {
    const auto lane = static_cast<int>(ptx::fresh_thread_index() % 32);
    return {first_row + lane / 4, first_column + lane % 4 * 2};
  }

  __device__ __forceinline__ int first_query() const { return kTransposed ? first_column : first_row; }
  __device__ __forceinline__ int first_key() const { return kTransposed ? first_row : first_column; }

  // Places outside the sequence read its nearest, and are hidden later.
  template <class Element, class Visit>
  __device__ __forceinline__ void gather(const Operand<4>& tensor, Scores& scores, const Visit& visit) const {
    const uint32_t last_row = (kTransposed ? sequence.keys : sequence.queries).length - 1;
    const uint32_t last_column = (kTransposed ? sequence.queries : sequence.keys).length - 1;
    const Corner corner = own_corner();
    const Element* first = first_entry<const Element>(tensor, sequence, head);
    scores.for_each([&](float& score, int own, int at) {
      const Element* line = first + min(corner.row + 8 * own, last_row) * tensor.strides[kTransposed ? 3 : 2];
      visit(score, __ldg(line + min(corner.column + at, last_column) * tensor.strides[kTransposed ? 2 : 3]));
    });
  }

  // The 8 queries that ldmatrix reads together lie in different banks.
  static __device__ __forceinline__ int slot_offset(uint32_t query, uint32_t chunk) {
    return 16 * (query * kChunks + (chunk ^ query * kChunks / 8 % kChunks));
  }
};

}  // namespace sf::cuda::attention::portable
