// Moves and turns tokens, a few heads at a time, through dense float rows.
#include <algorithm>

#include "cpu/rotary/plan.hpp"
#include "cpu/simd/memory.hpp"
#include "cpu/simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

constexpr int64_t kTileFloats = 2048;
constexpr int64_t kRowFloats = kMaxRotaryHeadSize + kLanes;  // whole vectors run past a row's end

// The angles of one position.
class Turn {
 public:
  explicit Turn(const TokenMoves& p) : p_(p) {}

  // Interleaved, each element gets its own cosine and its own signed sine.
  void move_to(int64_t position) {
    load_row(strided(p_.cos, 0, 1, position), p_.pairs, cos_);
    load_tile(strided(p_.sin, 0, 1, position), 1, p_.pairs, sin_, 0, p_.inverse ? -1 : 1);
    for (int64_t m = p_.pairs - 1; p_.interleaved && m >= 0; --m) {
      const float sine = sin_[m];
      cos_[2 * m] = cos_[2 * m + 1] = cos_[m];
      sin_[2 * m] = -sine;
      sin_[2 * m + 1] = sine;
    }
  }

  // Each stretch is written after the one before it, over what that one's last vector spilled.
  void apply(const float* x, int64_t size, float* out) const {
    const int64_t pairs = p_.pairs;
    if (p_.interleaved) {
      for (int64_t i = 0; i < 2 * pairs; i += kLanes) {
        const Vec own = load(x + i);
        store(mul_add(hn::Reverse2(kF32, own), load(sin_ + i), own * load(cos_ + i)), out + i);
      }
    } else {
      for (int64_t i = 0; i < pairs; i += kLanes) {
        store(hn::NegMulAdd(load(x + pairs + i), load(sin_ + i), load(x + i) * load(cos_ + i)), out + i);
      }
      for (int64_t i = 0; i < pairs; i += kLanes) {
        store(mul_add(load(x + i), load(sin_ + i), load(x + pairs + i) * load(cos_ + i)), out + pairs + i);
      }
    }
    for (int64_t i = 2 * pairs; i < size; i += kLanes) store(load(x + i), out + i);
  }

 private:
  const TokenMoves& p_;
  HWY_ALIGN float cos_[kRowFloats] = {};
  HWY_ALIGN float sin_[kRowFloats] = {};
};

}  // namespace

void move_tokens(const TokenMoves& p, const TokenMove& move, int64_t first, int64_t last) {
  const Route route = p.route();
  const TokenRun run = move.run();
  const int64_t heads = move.source.shape[2];
  const int64_t size = move.source.shape[3];
  const int64_t pitch = round_up(size, kLanes);
  HWY_ALIGN float given[kTileFloats + kLanes] = {};
  HWY_ALIGN float turned[kTileFloats + kLanes] = {};
  Turn turn(p);
  for (int64_t index = first; index < last; ++index) {
    const int64_t batch = index / run.length;
    const int64_t token = index % run.length;
    const Destination to = route.of(run, batch, token);
    const bool turns = to.kind == Destination::kTurned && p.pairs > 0;
    if (turns) turn.move_to(to.position);
    for (int64_t head = 0; head < heads && to.kind != Destination::kNowhere; head += kTileFloats / pitch) {
      const int64_t rows = std::min(heads - head, kTileFloats / pitch);
      if (to.kind == Destination::kZeros) {
        std::fill_n(given, rows * pitch, 0.0F);
      } else {
        load_tile(strided(move.source, 2, 3, batch, token, head), rows, size, given, pitch);
      }
      for (int64_t row = 0; row < rows && turns; ++row) turn.apply(given + row * pitch, size, turned + row * pitch);
      store_tile(turns ? turned : given, pitch, rows, size, strided(move.target, 2, 3, to.item, to.row, head));
    }
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
