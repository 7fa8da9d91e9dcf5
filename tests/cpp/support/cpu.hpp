// Runs operators on the CPU, on each of its instruction sets.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <seqfuse/core.hpp>
#include <string>
#include <vector>

#include "cpu/isa.hpp"

namespace sf::test {

// Calls body() with each supported ISA forced in turn.
template <class Body>
void for_each_isa(const Body& body) {
  struct Restore {
    const char* value;
    ~Restore() { sf_set_setting("cpu_isa", value); }
  } const restore{cpu::isa_setting().value()};
  for (const cpu::Isa isa : cpu::supported_isas()) {
    SCOPED_TRACE(cpu::isa_name(isa));
    cpu::isa_setting().set(cpu::isa_name(isa));
    body();
  }
}

// Runs an operator of seqfuse.hpp in a misaligned workspace full of NaN, and checks that it stays inside.
template <class Args, auto kPlan, auto kRun>
sf_plan run(seqfuse::Operator<Args, kPlan, kRun> op, const Args& args, int64_t threads = 2) {
  constexpr int64_t kGuard = 1001;
  constexpr uint8_t kPoison = 0xff;
  const sf_plan plan = op.plan(args, {.threads = threads});
  std::vector<uint8_t> memory(plan.workspace_bytes + 2 * kGuard, kPoison);
  op.run(args, {.workspace = &memory[kGuard], .workspace_bytes = plan.workspace_bytes, .threads = threads});
  EXPECT_EQ(std::count(memory.begin(), memory.begin() + kGuard, kPoison), kGuard) << "wrote before the workspace";
  EXPECT_EQ(std::count(memory.end() - kGuard, memory.end(), kPoison), kGuard) << "wrote past the workspace";
  return plan;
}

}  // namespace sf::test
