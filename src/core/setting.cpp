#include "core/setting.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <utility>

#include "core/error.hpp"

namespace sf {

Setting::Setting(const char* name, std::vector<const char*> choices) : name_(name), choices_(std::move(choices)) {
  std::string variable = concat("SEQFUSE_", name);
  for (char& letter : variable) letter = static_cast<char>(std::toupper(letter));
  const char* value = std::getenv(variable.c_str());
  if (value != nullptr && *value != '\0') index_ = find(value, variable);
}

size_t Setting::find(std::string_view value, std::string_view source) const {
  const auto found = std::find(choices_.begin(), choices_.end(), value);
  if (found != choices_.end()) return static_cast<size_t>(found - choices_.begin());
  std::string allowed;
  for (const char* choice : choices_) allowed += concat(allowed.empty() ? "" : ", ", choice);
  invalid("", source, ": got \"", value, "\", expected one of ", allowed);
}

}  // namespace sf
