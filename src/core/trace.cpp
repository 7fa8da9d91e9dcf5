#include "core/trace.hpp"

#include <cstdio>

#include "core/text.hpp"

namespace sf {

Setting& trace_setting() {
  static Setting setting("trace", {"0", "1"});
  return setting;
}

void trace_call(const char* op, DeviceId device, const Plan& plan, double flops, double bytes) {
  if (trace_setting().index() == 0) return;
  const std::string line =
      concat("seqfuse: ", op, " device=", device, " kernel=", plan.kernel, " flops=", flops, " bytes=", bytes,
             " workspace=", plan.workspace_bytes, *plan.reason != 0 ? " reason=" : "", plan.reason, "\n");
  std::fputs(line.c_str(), stderr);
}

}  // namespace sf
