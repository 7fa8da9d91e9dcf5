// Runs independent pieces of work on several threads.
#pragma once

#include <cstdint>

namespace sf::cpu {

// How a parallel_for hands out its indices.
enum class Order : uint8_t {
  kRising,  // one at a time, from the lowest
  kByHome,  // each thread starts on the same share at every call, whose data may still be in its core's cache
};

namespace detail {

using Task = void (*)(const void* closure, int64_t index, int worker);

void run_on_threads(int threads, int64_t count, Task task, const void* closure, Order order);

}  // namespace detail

// The cores that this process may run on.
int available_cores();

// Calls body(index, worker) for every index below `count`, and returns when all calls have.
//
// `worker` is below min(threads, count) and no two running calls share it, so it can select scratch memory. Put the
// longest work first, and make each piece worth a microsecond or more. The caller's thread takes part, and may turn out
// to be the only one. If a call throws, no more are started and the exception is rethrown here. Safe from several
// threads at once, from inside a body, and after fork().
template <class Body>
void parallel_for(int threads, int64_t count, const Body& body, Order order = Order::kRising) {
  if (threads <= 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) body(index, 0);
    return;
  }
  const detail::Task task = [](const void* closure, int64_t index, int worker) {
    (*static_cast<const Body*>(closure))(index, worker);
  };
  detail::run_on_threads(threads, count, task, &body, order);
}

}  // namespace sf::cpu
