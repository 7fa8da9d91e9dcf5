// A fuzzer of the C interface on the CPU. It draws a valid call, may damage it, and holds the library to this:
//
//   - An undamaged call is accepted.
//   - A refused call has written nothing, and its message names an argument, what came and what is allowed.
//   - An accepted call writes only its outputs' elements, all of them, and gives the same bits whatever its outputs,
//     its workspace and the gaps in its inputs held.
//
// Call n follows from FUZZ_SEED and n alone. The run starts at FUZZ_FIRST, and lasts FUZZ_SECONDS or else a fixed
// number of calls. scripts/test-sanitizers.sh runs it with the sanitizers, which see the reads too.
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <latch>
#include <list>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "fuzz/arguments.hpp"

namespace sf::fuzz {
namespace {

constexpr double kMostFlops = 3e7;
constexpr size_t kMostWorkspace = 8 << 20;
constexpr int64_t kMostThreads = 8;

struct Tally {
  int64_t plans = 0, planned = 0, runs = 0, ran = 0;
};

bool has_field(const Entry& entry, const std::string& name) {
  return std::ranges::find(entry.fields, name, &Field::name) != entry.fields.end();
}

// Asks the forward pass how large they are.
void add_checkpoints(Call& call, const Entry& entry, Random& random) {
  const bool backward = has_field(entry, "dout");
  if (!has_field(entry, "checkpoints") || (!backward && random.one_in(3))) return;
  const Entry& forward = backward ? (&entry)[-1] : entry;
  const Room room = room_for(call, forward);
  sf_plan plan{};
  if (room != Room::kNone) Arguments(call, forward, room, 0, 0).plan(plan);
  call.tensors["checkpoints"] = {.dtype = {kDLFloat, 32, 1}, .shape = {plan.checkpoint_elements}};
}

Call valid_call(const Entry& entry, Random& random) {
  Call call = entry.draw(random);
  call.threads = random.among({1, 1, 1, 2, 3, 5});
  call.workspace_misalignment = random.between(0, 300);
  add_checkpoints(call, entry, random);
  return call;
}

// One call's trip through its plan and its run. Each step returns what went wrong, or "".
class Trial {
 public:
  Trial(const Entry& entry, uint64_t seed) : entry_(entry), random_(seed), call_(valid_call(entry, random_)) {
    rearranged_ = random_.one_in(2);
    if (rearranged_) rearrange(call_, random_);
    mutations_ = random_.among({0, 0, 1, 1, 1, 1, 2, 3});
    for (int i = 0; i < mutations_; ++i) mutate(call_, entry, random_);
  }

  std::string describe() const { return fuzz::describe(call_, entry_); }

  std::string go(Tally& tally) {
    const Room room = room_for(call_, entry_);
    if (room == Room::kNone) return "";
    const uint64_t seed = random_.bits();
    Arguments first(call_, entry_, room, seed, 0xff);
    sf_plan plan{};
    const sf_status planned = first.plan(plan);
    ++tally.plans;
    tally.planned += planned == SF_OK ? 1 : 0;
    const bool args_refused = planned != SF_OK && sf_last_error_argument() != std::string("plan");
    if (std::string fault = judge(planned, first) + judge(plan); !fault.empty()) return "its plan " + fault;
    if (room != Room::kToRun || !is_cheap(plan)) return "";

    const sf_status ran = first.run(plan.workspace_bytes);
    ++tally.runs;
    tally.ran += ran == SF_OK ? 1 : 0;
    if (std::string fault = judge(ran, first); !fault.empty()) return "it " + fault;
    if (ran != SF_OK) return "";
    if (args_refused && call_.context.resize == 0) return "it ran, though its plan was refused";

    Arguments second(call_, entry_, room, seed, 0x3c);
    if (second.run(plan.workspace_bytes) != SF_OK) return "it was refused the second time";
    if (std::string fault = judge(SF_OK, second); !fault.empty()) return "it " + fault;
    const std::string output = first.difference(second);
    return output.empty() ? "" : output + " differs when unused memory does";
  }

 private:
  bool is_cheap(const sf_plan& plan) const {
    return plan.flops <= kMostFlops && plan.workspace_bytes <= kMostWorkspace && call_.threads <= kMostThreads;
  }

  std::string judge(sf_status status, const Arguments& arguments) const {
    if (const std::string stray = arguments.stray_write(); !stray.empty()) return "wrote to " + stray;
    if (status == SF_OK) return "";
    const std::string message = sf_last_error();
    const std::string name = sf_last_error_argument();
    const bool is_named = has_field(entry_, name) || name == "args" || name == "context" || name == "plan" ||
                          name == "threads" || name == "workspace";
    const bool is_clear = message.starts_with(name + ": got ") && message.find("expected") != std::string::npos;
    if (status > SF_UNSUPPORTED_LAYOUT || !is_named || !is_clear) return "failed unclearly: " + message;
    const bool is_excused = mutations_ > 0 || call_.vast || (rearranged_ && status == SF_UNSUPPORTED_LAYOUT);
    return is_excused ? "" : "was refused, though valid: " + message;
  }

  // A count that overflowed shows as a negative one.
  static std::string judge(const sf_plan& plan) {
    const bool is_sound = std::isfinite(plan.flops + plan.bytes) && plan.flops >= 0 && plan.bytes >= 0 &&
                          plan.checkpoint_elements >= 0 && static_cast<int64_t>(plan.workspace_bytes) >= 0;
    return is_sound ? "" : "has a count that is negative or not finite";
  }

  const Entry& entry_;
  Random random_;
  Call call_;
  bool rearranged_ = false;
  int mutations_ = 0;
};

int64_t from_environment(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : fallback;
}

const char* current_isa() {
  const char* name = "";
  sf_get_setting("cpu_isa", &name);
  return name;
}

// What is under way, for a sanitizer that aborts.
int64_t current_number = 0;
const Trial* current_trial = nullptr;

std::string describe_current() {
  const std::string call = current_trial != nullptr ? current_trial->describe() : "";
  return "FUZZ_FIRST=" + std::to_string(current_number) + " on " + current_isa() + ": " + call + "\n";
}

void report(const std::vector<Tally>& tallies) {
  const auto share = [](int64_t part, int64_t whole) { return 100.0 * static_cast<double>(part) / whole; };
  std::printf("%-28s %9s %9s %9s %9s\n", "", "plans", "accepted", "runs", "accepted");
  for (size_t i = 0; i < tallies.size(); ++i) {
    const Tally& tally = tallies[i];
    std::printf("%-28s %9lld %8.1f%% %9lld %8.1f%%\n", entries()[i].name, static_cast<long long>(tally.plans),
                share(tally.planned, tally.plans), static_cast<long long>(tally.runs), share(tally.ran, tally.runs));
  }
}

TEST(Fuzz, KnowsEveryField) {
  for (const Entry& entry : entries()) {
    EXPECT_EQ(entry.struct_size, 8 * (entry.fields.size() + 1)) << entry.name << " in tests/cpp/fuzz/entries.cpp";
  }
}

TEST(Fuzz, CallsGiveResultsOrCleanErrors) {
  constexpr int64_t kCalls = 2500;
  const int64_t seed = from_environment("FUZZ_SEED", 1);
  const int64_t first = from_environment("FUZZ_FIRST", 0);
  const std::chrono::seconds duration(from_environment("FUZZ_SECONDS", 0));
  const auto start = std::chrono::steady_clock::now();
  const auto goes_on = [&] {
    return duration.count() > 0 ? std::chrono::steady_clock::now() < start + duration : current_number < first + kCalls;
  };

  std::istringstream names(sf_cpu_isas());
  const std::vector<std::string> isas(std::istream_iterator<std::string>(names), {});
  const char* isa = current_isa();
  const auto handler = std::signal(SIGABRT, [](int) { std::fputs(describe_current().c_str(), stderr); });
  std::vector<Tally> tallies(entries().size());
  for (current_number = first; goes_on() && !HasFailure(); ++current_number) {
    const size_t which = current_number % entries().size();
    Random random(Random(seed).bits() + current_number);
    ASSERT_EQ(sf_set_setting("cpu_isa", isas[random.bits() % isas.size()].c_str()), SF_OK);
    Trial trial(entries()[which], random.bits());
    current_trial = &trial;
    if (const std::string fault = trial.go(tallies[which]); !fault.empty()) {
      ADD_FAILURE() << describe_current() << fault;
    }
    current_trial = nullptr;
  }
  std::signal(SIGABRT, handler);
  sf_set_setting("cpu_isa", isa);

  if (HasFailure()) return;
  if (duration.count() > 0) report(tallies);
  for (size_t i = 0; i < tallies.size(); ++i) {
    EXPECT_GT(4 * tallies[i].ran, tallies[i].runs) << entries()[i].name << " refuses too much for this to test it";
  }
}

// The threads make the same call, each in its own memory and with helpers from the pool.
TEST(Threads, EightCallersGetTheBitsOfOne) {
  constexpr int kCallers = 8;
  constexpr uint64_t kCallsEach = 3;
  for (const Entry& entry : entries()) {
    Random random(0);
    for (uint64_t made = 0; made < kCallsEach;) {
      const Call call = valid_call(entry, random);
      sf_plan plan{};
      if (room_for(call, entry) != Room::kToRun) continue;
      Arguments alone(call, entry, Room::kToRun, made, 0xff);
      ASSERT_EQ(alone.plan(plan), SF_OK) << sf_last_error();
      if (call.threads == 1 || plan.bytes < 3e4 || plan.flops > kMostFlops / 10) continue;

      std::list<Arguments> copies;
      for (int i = 0; i < kCallers; ++i) copies.emplace_back(call, entry, Room::kToRun, made, 0xff);
      std::latch ready(kCallers);
      std::vector<std::jthread> callers;
      for (Arguments& copy : copies) {
        callers.emplace_back([&] {
          ready.arrive_and_wait();
          EXPECT_EQ(copy.run(plan.workspace_bytes), SF_OK);
        });
      }
      callers.clear();
      ASSERT_EQ(alone.run(plan.workspace_bytes), SF_OK);
      for (const Arguments& copy : copies) EXPECT_EQ(copy.difference(alone), "") << describe(call, entry);
      ++made;
    }
  }
}

}  // namespace
}  // namespace sf::fuzz
