#include "cpu/openmp.hpp"

#ifdef _WIN32

namespace sf::cpu {

OpenMpParallel loaded_openmp() { return nullptr; }

}  // namespace sf::cpu

#else

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>

namespace sf::cpu {
namespace {

std::atomic<bool> forked_since_load = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked_since_load = true; });

// A child may load this library only after the fork. Linux says so in the ninth field of the process's status.
bool forked_without_exec() noexcept try {
  constexpr unsigned kForkNoExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));  // the second field is a name in parentheses
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkNoExec) != 0;
} catch (const std::exception&) {
  return true;
}

const bool kForkedBeforeLoad = forked_without_exec();

}  // namespace

OpenMpParallel loaded_openmp() {
  static std::atomic<OpenMpParallel> found = nullptr;
  if (kForkedBeforeLoad || forked_since_load) return nullptr;
  if (found == nullptr) found = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return found;
}

}  // namespace sf::cpu

#endif
