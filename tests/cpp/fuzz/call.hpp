// A call of the C interface as plain data, which the fuzzer draws, damages and then lays out in memory.
#pragma once

#include <seqfuse/core.h>

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

namespace sf::fuzz {

using Integers = std::vector<int64_t>;

inline constexpr DLDataType kBool{6, 8, 1};  // kDLBool, which older DLPack headers lack

// SplitMix64. It costs nothing to seed, so each call has a stream of its own and can be made again alone.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() {
    uint64_t word = state_ += 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
  }

  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(bits() % (most - least + 1)); }
  bool one_in(int chances) { return bits() % chances == 0; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

  // 0 to count - 1 in any order.
  Integers shuffled(int64_t count);

 private:
  uint64_t state_;
};

// A tensor argument.
struct Operand {
  DLDataType dtype;
  Integers shape;
  Integers strides;  // none: a null pointer
  Integers indices;  // an integer tensor's values in row-major order, repeated if they run out
  float least = -1;  // a float tensor's values lie between these two
  float most = 1;
  bool extremes = false;  // but for some, which are NaN, infinite, huge or subnormal
  DLDevice device{kDLCPU, 0};
  int64_t byte_offset = 0;
  int64_t misalignment = 0;
  bool null_data = false;
  bool null_shape = false;
  bool negative_rank = false;
};

// How one of the three structs is handed over.
struct Envelope {
  int64_t resize = 0;          // added to its struct_size
  bool unknown_field = false;  // what it has grown by is not zero
  bool null = false;
};

// Fields go by name, and an entry point takes those that it has. One Call thus serves an operator's two passes.
struct Call {
  std::map<std::string, Operand> tensors;
  std::map<std::string, std::string> aliases;  // fields that are given another's tensor
  std::map<std::string, int64_t> integers;
  std::map<std::string, double> reals;
  Envelope args, context, plan;
  int64_t threads = 1;
  int64_t spare_workspace = 0;  // in bytes; negative if it falls short
  int64_t workspace_misalignment = 0;
  bool null_workspace = false;
  bool vast = false;  // some size may be past an operator's limits
};

struct Field {
  enum Role : uint8_t {
    kRead,
    kWritten,  // every element
    kUpdated,  // read, or written only in part
    kOpaque,   // written in a way that is the library's business
    kInteger,
    kReal
  };

  std::string name;
  Role role;

  bool is_tensor() const { return role < kInteger; }
};

struct Entry {
  const char* name;
  size_t struct_size;
  sf_status (*plan)(const void* args, const sf_context* context, sf_plan* plan);
  sf_status (*run)(const void* args, const sf_context* context);
  Call (*draw)(Random& random);  // a valid call, but for its checkpoints, whose size takes a plan to learn
  std::vector<Field> fields;     // those after struct_size, in order
};

// Every operator's entry points. A backward pass comes right after its forward pass.
const std::vector<Entry>& entries();

// Gives some tensors other strides and offsets, which an operator may refuse but must not mind.
void rearrange(Call& call, Random& random);

// Changes one thing that the entry point sees, with no care for whether the call stays valid.
void mutate(Call& call, const Entry& entry, Random& random);

// The strides of row-major order.
Integers dense_strides(const Integers& shape);

// The product of the sizes, with an empty axis counted as 1: what a loop over the tensor might cost.
double volume(const Integers& shape);

std::string describe(const Call& call, const Entry& entry);

}  // namespace sf::fuzz
