#include "core/error.hpp"

#include <cstdio>
#include <new>

namespace sf {
namespace {

// A fixed buffer, so that reporting an allocation failure cannot fail in turn.
thread_local char last_message[1024];
thread_local const char* last_argument = "";

sf_status record(sf_status status, const char* argument, const char* message) {
  std::snprintf(last_message, sizeof last_message, "%s", message);
  last_argument = argument;
  return status;
}

}  // namespace

sf_status record_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), error.argument(), error.what());
  } catch (const std::bad_alloc&) {
    return record(SF_OUT_OF_MEMORY, "", "out of host memory");
  } catch (const std::exception& error) {
    return record(SF_INTERNAL_ERROR, "", error.what());
  } catch (...) {
    return record(SF_INTERNAL_ERROR, "", "unknown exception");
  }
}

}  // namespace sf

const char* sf_last_error() { return sf::last_message; }

const char* sf_last_error_argument() { return sf::last_argument; }
