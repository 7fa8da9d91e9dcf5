// Checks what PTO's simulator does not: it runs instructions one by one and ignores flags and barriers.
//
// Include this before a kernel. It puts a macro in front of each instruction, which records the bytes of the buffer
// that it reads and writes. Two accesses to a 32-byte line, one of them a write, are a fault unless flags or barriers
// order them, even on one pipe. So are a wait for a flag that is not set, and setting one that is.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include <pto/pto-inst.hpp>

namespace sf::ascend::test {

constexpr size_t kChipBytes = 192 * 1024, kLineBytes = 32;

inline char* buffer() { return pto::NPUMemoryModel::Instance().GetUBBase(); }

class Pipes {
 public:
  void set(int from, int to, int event) {
    Clock clock = finished_[from];
    clock[from] = issued_[from];
    if (!flags_.emplace(std::array{from, to, event}, clock).second) report("a flag is set twice");
  }

  void wait(int from, int to, int event) {
    const auto flag = flags_.extract({from, to, event});
    if (!flag) return report("a wait never ends");
    for (int pipe = 0; pipe < kPipes; ++pipe) finished_[to][pipe] = std::max(finished_[to][pipe], flag.mapped()[pipe]);
  }

  void barrier(int pipe) {
    if (pipe == PIPE_ALL) {
      finished_.fill(issued_);
    } else {
      finished_[pipe][pipe] = issued_[pipe];
    }
  }

  template <class... Operands>
  void issue(int pipe, const char* name, const auto& written, const Operands&... read) {
    ++issued_[pipe];
    (touch(pipe, name, read, false), ...);
    touch(pipe, name, written, true);
  }

  // The first fault, or nothing. A kernel must end with its flags clear, or the core's next one would find them set.
  std::string fault() const { return fault_.empty() && !flags_.empty() ? "a flag is left set" : fault_; }

 private:
  static constexpr int kPipes = 8;
  using Clock = std::array<int, kPipes>;  // an instruction's number on each pipe
  struct Line {
    Clock read{}, written{};
  };

  template <class Operand>
  void touch(int pipe, const char* name, const Operand& operand, bool writes) {
    if constexpr (pto::is_tile_data_v<Operand>) {
      touch(pipe, name, reinterpret_cast<const char*>(operand.data()) - buffer(),
            Operand::Numel * sizeof(typename Operand::DType), writes);
    }
  }

  void touch(int pipe, const char* name, size_t offset, size_t bytes, bool writes) {
    if (offset % kLineBytes != 0 || offset + bytes > pto::TMP_UB_OFFSET) {
      return report(std::string(name) + " is misplaced");
    }
    for (size_t i = offset / kLineBytes; i < (offset + bytes) / kLineBytes; ++i) {
      for (const int other : {PIPE_V, PIPE_MTE2, PIPE_MTE3}) {
        const auto pending = [&](int number) {
          return number > finished_[pipe][other] && !(other == pipe && number == issued_[pipe]);
        };
        if (pending(lines_[i].written[other]) || (writes && pending(lines_[i].read[other]))) {
          return report(std::string(name) + " races");
        }
      }
      (writes ? lines_[i].written : lines_[i].read)[pipe] = issued_[pipe];
    }
  }

  void report(const std::string& fault) {
    if (fault_.empty()) fault_ = fault;
  }

  Clock issued_{};
  std::array<Clock, kPipes> finished_{};  // what is known to have ended before each pipe's next instruction starts
  std::map<std::array<int, 3>, Clock> flags_;
  std::vector<Line> lines_{kChipBytes / kLineBytes};
  std::string fault_;
};

inline Pipes pipes;

// The simulator zeroes the whole tile. The chip writes only the lines that hold data, so the others are put back.
template <class Tile, class Global>
void load_as_the_chip_does(Tile& tile, Global& global) {
  using T = typename Tile::DType;
  const std::vector<T> before(tile.data(), tile.data() + Tile::Numel);
  pto::TLOAD(tile, global);
  constexpr size_t kLine = kLineBytes / sizeof(T);
  for (size_t row = 0; row < Tile::Rows; ++row) {
    const size_t written = row < tile.GetValidRow() ? (tile.GetValidCol() + kLine - 1) / kLine * kLine : 0;
    const size_t first = row * Tile::Cols + written;
    std::copy_n(before.data() + first, Tile::Cols - written, tile.data() + first);
  }
}

}  // namespace sf::ascend::test

#undef set_flag
#undef wait_flag
#define SF_PIPES ::sf::ascend::test::pipes
#define set_flag(...) SF_PIPES.set(__VA_ARGS__)
#define wait_flag(...) SF_PIPES.wait(__VA_ARGS__)
#define pipe_barrier(pipe) SF_PIPES.barrier(pipe)

#define TLOAD(...) \
  (SF_PIPES.issue(PIPE_MTE2, "TLOAD", __VA_ARGS__), ::sf::ascend::test::load_as_the_chip_does(__VA_ARGS__))
#define TSTORE(...) (SF_PIPES.issue(PIPE_MTE3, "TSTORE", __VA_ARGS__), pto::TSTORE(__VA_ARGS__))
#define SF_VECTOR(NAME, ...) (SF_PIPES.issue(PIPE_V, #NAME, __VA_ARGS__), pto::NAME(__VA_ARGS__))
#define TABS(...) SF_VECTOR(TABS, __VA_ARGS__)
#define TADD(...) SF_VECTOR(TADD, __VA_ARGS__)
#define TADDS(...) SF_VECTOR(TADDS, __VA_ARGS__)
#define TCOLEXPANDADD(...) SF_VECTOR(TCOLEXPANDADD, __VA_ARGS__)
#define TCOLEXPANDMUL(...) SF_VECTOR(TCOLEXPANDMUL, __VA_ARGS__)
#define TCVT(...) SF_VECTOR(TCVT, __VA_ARGS__)
#define TDIV(...) SF_VECTOR(TDIV, __VA_ARGS__)
#define TEXP(...) SF_VECTOR(TEXP, __VA_ARGS__)
#define TEXPANDS(...) SF_VECTOR(TEXPANDS, __VA_ARGS__)
#define TLOG(...) SF_VECTOR(TLOG, __VA_ARGS__)
#define TMAXS(...) SF_VECTOR(TMAXS, __VA_ARGS__)
#define TMOV(...) SF_VECTOR(TMOV, __VA_ARGS__)
#define TMUL(...) SF_VECTOR(TMUL, __VA_ARGS__)
#define TMULS(...) SF_VECTOR(TMULS, __VA_ARGS__)
#define TROWEXPANDDIV(...) SF_VECTOR(TROWEXPANDDIV, __VA_ARGS__)
#define TROWEXPANDMUL(...) SF_VECTOR(TROWEXPANDMUL, __VA_ARGS__)
#define TROWSUM(...) SF_VECTOR(TROWSUM, __VA_ARGS__)
#define TSQRT(...) SF_VECTOR(TSQRT, __VA_ARGS__)
#define TSUB(...) SF_VECTOR(TSUB, __VA_ARGS__)
