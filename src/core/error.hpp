// Failures are exceptions inside the library and status codes outside it.
#pragma once

#include <seqfuse/core.h>

#include <stdexcept>
#include <string>

#include "core/text.hpp"

namespace sf {

class Error : public std::runtime_error {
 public:
  // `argument` is a string literal: the field at fault, which then leads the message, or "".
  Error(sf_status status, const char* argument, const std::string& message)
      : std::runtime_error(*argument != '\0' ? concat(argument, ": ", message) : message),
        status_(status),
        argument_(argument) {}

  sf_status status() const { return status_; }
  const char* argument() const { return argument_; }

 private:
  sf_status status_;
  const char* argument_;
};

// Messages say what came and what is allowed: invalid("scale", "got ", scale, ", expected a finite number").
template <class... Parts>
[[noreturn]] void invalid(const char* argument, const Parts&... parts) {
  throw Error(SF_INVALID_ARGUMENT, argument, concat(parts...));
}

template <class... Parts>
[[noreturn]] void unsupported(const char* argument, const Parts&... parts) {
  throw Error(SF_UNSUPPORTED, argument, concat(parts...));
}

// Call from a catch block: keeps the exception for sf_last_error() and returns its status.
sf_status record_current_exception() noexcept;

// Runs the body of a C entry point.
template <class Body>
sf_status guarded(const Body& body) noexcept {
  try {
    body();
    return SF_OK;
  } catch (...) {
    return record_current_exception();
  }
}

}  // namespace sf
