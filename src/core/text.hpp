// Builds messages and kernel names out of strings and numbers.
#pragma once

#include <concepts>
#include <cstdio>
#include <string>
#include <string_view>

namespace sf {

inline void append(std::string& text, std::string_view part) { text += part; }

inline void append(std::string& text, std::integral auto number) { text += std::to_string(number); }

inline void append(std::string& text, std::floating_point auto number) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", static_cast<double>(number));
  text += digits;
}

// Joins its arguments. Other types take part by declaring their own append().
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

}  // namespace sf
