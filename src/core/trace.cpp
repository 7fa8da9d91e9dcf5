#include "core/trace.hpp"

#include <cstdio>
#include <mutex>
#include <set>
#include <string>

#include "core/text.hpp"

namespace sf {
namespace {

void log_choice(const char* op, DeviceId device, const Plan& plan) {
  static auto& mutex = *new std::mutex;
  static auto& logged = *new std::set<std::string>;
  const std::string line = concat("seqfuse: ", op, " on ", device, " runs ", plan.kernel,
                                  *plan.reason != 0 ? ", because " : "", plan.reason, "\n");
  const std::scoped_lock lock(mutex);
  if (logged.insert(line).second) std::fputs(line.c_str(), stderr);
}

}  // namespace

Setting& trace_setting() {
  static Setting& setting = *new Setting("trace", {"0", "1"});
  return setting;
}

Setting& log_setting() {
  static Setting& setting = *new Setting("log", {"0", "1"});
  return setting;
}

bool is_tracing() { return log_setting().index() != 0 || trace_setting().index() != 0; }

void trace_call(const char* op, DeviceId device, const Plan& plan, double flops, double bytes) {
  if (log_setting().index() != 0) log_choice(op, device, plan);
  if (trace_setting().index() == 0) return;
  const std::string line =
      concat("seqfuse: ", op, " device=", device, " kernel=", plan.kernel, " flops=", flops, " bytes=", bytes,
             " workspace=", plan.workspace_bytes, *plan.reason != 0 ? " reason=" : "", plan.reason, "\n");
  std::fputs(line.c_str(), stderr);
}

}  // namespace sf
