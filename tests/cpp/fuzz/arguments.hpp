// A Call laid out in memory. Each tensor, shape and struct is a heap block that ends where it does, so that
// AddressSanitizer sees the first byte past it.
#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "fuzz/call.hpp"

namespace sf::fuzz {

using Bytes = std::vector<uint8_t>;

// What can be done with a call, given that its tensors have to be as large as they say.
enum class Room : uint8_t {
  kNone,
  kToPlan,  // they lie in address space that cannot be read or written
  kToRun
};

Room room_for(const Call& call, const Entry& entry);

class Arguments {
 public:
  // Values come from `seed`. All else holds `poison`: outputs, the workspace and the gaps between elements.
  Arguments(const Call& call, const Entry& entry, Room room, uint64_t seed, uint8_t poison);

  // `result` gets the fields that the call's sf_plan has room for.
  sf_status plan(sf_plan& result);

  // With the workspace that a plan asked for, but for the call's changes to it.
  sf_status run(size_t workspace_bytes);

  // The name of something that the latest call wrote and should not have, or "".
  std::string stray_write() const;

  // The name of an output that differs between two runs, or "".
  std::string difference(const Arguments& other) const;

 private:
  struct Buffer {
    std::string name;
    Field::Role role;
    Operand operand;
    Bytes memory, before;
    int64_t origin = 0;  // of the first element, in memory
    DLTensor tensor{};
  };

  const DLTensor* tensor_for(const Field& field, Room room);
  Bytes context_with(void* workspace, size_t bytes) const;

  const Call& call_;
  const Entry& entry_;
  uint8_t poison_;
  std::list<Buffer> buffers_;
  Bytes args_;

  // Of the latest call.
  sf_status status_ = SF_OK;
  bool planned_ = false;
  bool spilled_ = false;  // it wrote where it must not in the sf_plan or the workspace
};

}  // namespace sf::fuzz
