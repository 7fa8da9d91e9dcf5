// Process-wide switches, which start from the environment and can be changed through sf_set_setting().
#pragma once

#include <atomic>
#include <cstddef>
#include <string_view>
#include <vector>

namespace sf {

class Setting {
 public:
  // The first choice is the default. `name` in upper case, after SEQFUSE_, is the environment variable.
  Setting(const char* name, std::vector<const char*> choices);

  const char* name() const { return name_; }
  size_t index() const { return index_.load(std::memory_order_relaxed); }
  const char* value() const { return choices_[index()]; }

  // Throws for a value that is not among the choices; so does the constructor for one from the environment.
  void set(std::string_view value) { index_ = find(value, name_); }

 private:
  size_t find(std::string_view value, std::string_view source) const;

  const char* name_;
  std::vector<const char*> choices_;
  std::atomic<size_t> index_ = 0;
};

}  // namespace sf
