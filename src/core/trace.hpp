// The call trace: one line on stderr for each operator that runs, when the `trace` setting is on. With the
// `log` setting, one line for each choice of kernel that has not been made before.
#pragma once

#include "core/plan.hpp"
#include "core/setting.hpp"
#include "core/tensor.hpp"

namespace sf {

Setting& trace_setting();
Setting& log_setting();

void trace_call(const char* op, DeviceId device, const Plan& plan, double flops, double bytes);

// Whether trace_call() would print anything.
bool is_tracing();

}  // namespace sf
