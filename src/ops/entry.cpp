#include "ops/entry.hpp"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string_view>

#include "core/expect.hpp"

namespace sf::detail {
namespace {

constexpr size_t kMaxStructSize = 4096;
constexpr int64_t kCheckpointAlignment = 16;

size_t checked_struct_size(const void* given, const char* name) {
  if (given == nullptr) invalid(name, "got a null pointer, expected a struct");
  const size_t size = *static_cast<const size_t*>(given);
  if (size < sizeof(size_t) || size > kMaxStructSize || size % sizeof(size_t) != 0) {
    invalid(name, "got struct_size ", size, ", expected the struct's sizeof");
  }
  return size;
}

// What the caller must bring: the plan's bytes, and room to align them.
size_t padded_workspace(const Plan& plan) {
  return plan.workspace_bytes > 0 ? plan.workspace_bytes + kWorkspaceAlignment : 0;
}

}  // namespace

void read_struct(const void* source, void* target, size_t target_size, const char* name) {
  const size_t source_size = checked_struct_size(source, name);
  const size_t known = std::min(source_size, target_size);
  const auto* bytes = static_cast<const unsigned char*>(source);
  if (std::any_of(bytes + known, bytes + source_size, [](unsigned char byte) { return byte != 0; })) {
    unsupported(name, "got a field of a later release than this library, ", sf_version(), "; expected zeros past byte ",
                known);
  }
  std::memcpy(target, source, known);
}

sf_context read_context(const sf_context* context) {
  sf_context result{};
  if (context != nullptr) read_struct(context, &result, sizeof result, "context");
  if (result.threads < 0) invalid("threads", "got ", result.threads, ", expected 0 (one per core) or more");
  return result;
}

void blame_settings(Plan& plan, const cpu::Device& device) {
  if (device.isa != cpu::supported_isas().front())
    plan.reason = "the cpu_isa setting rules out a wider instruction set";
}

void blame_settings(Plan& plan, const cuda::Device& device) {
  if (device.portable && device.arch == 90 && plan.kernel.find("_portable") != std::string::npos) {
    plan.reason = "the cuda_path setting is \"portable\"";
  }
}

void expect_checkpoints(const Tensor& checkpoints, const Plan& plan) {
  if (checkpoints.rank != 1 || checkpoints.shape[0] < plan.checkpoint_elements) {
    expect_shape(checkpoints, {{"checkpoint_elements", plan.checkpoint_elements}});
  }
  expect_contiguous_along(checkpoints, 0, kCheckpointAlignment);
}

Resources resources_for(const Plan& plan, const sf_context& context) {
  size_t available = context.workspace != nullptr ? context.workspace_bytes : 0;
  if (available < padded_workspace(plan)) {
    invalid("workspace", "got ", available, " bytes, expected the plan's ", padded_workspace(plan));
  }
  void* workspace = context.workspace;
  std::align(kWorkspaceAlignment, plan.workspace_bytes, workspace, available);
  return {.stream = context.stream, .workspace = static_cast<std::byte*>(workspace)};
}

void write_plan(const Plan& plan, double flops, double bytes, sf_plan* target) {
  sf_plan result{.struct_size = checked_struct_size(target, "plan"),
                 .kernel = {},
                 .workspace_bytes = padded_workspace(plan),
                 .flops = flops,
                 .bytes = bytes,
                 .checkpoint_elements = plan.checkpoint_elements,
                 .reason = {}};
  plan.kernel.copy(result.kernel, sizeof result.kernel - 1);
  std::string_view(plan.reason).copy(result.reason, sizeof result.reason - 1);
  std::memcpy(target, &result, std::min(result.struct_size, sizeof result));
}

}  // namespace sf::detail
