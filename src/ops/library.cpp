// The C entry points that are about the library and not about one operator.
#include <seqfuse/core.h>

#include <string>
#include <string_view>

#include "core/error.hpp"
#include "core/trace.hpp"
#include "cpu/isa.hpp"
#include "cuda/driver/device.hpp"
#include "cuda/driver/image.hpp"
#include "ops/indices.hpp"

namespace sf {
namespace {

Setting& find_setting(const char* name) {
  if (name == nullptr) invalid("name", "got a null pointer, expected a setting's name");
  std::string known;
  for (Setting* setting :
       {&cpu::isa_setting(), &trace_setting(), &check_setting(), &cuda::path_setting(), &log_setting()}) {
    if (std::string_view(name) == setting->name()) return *setting;
    known += concat(known.empty() ? "" : ", ", setting->name());
  }
  invalid("name", "got \"", name, "\", expected one of ", known);
}

template <class Items, class NameOf>
std::string join_names(const Items& items, NameOf name_of) {
  std::string names;
  for (const auto& item : items) names += concat(names.empty() ? "" : " ", name_of(item));
  return names;
}

}  // namespace
}  // namespace sf

const char* sf_version() { return SEQFUSE_VERSION; }

sf_status sf_set_setting(const char* name, const char* value) {
  return sf::guarded([&] {
    if (value == nullptr) sf::invalid("value", "got a null pointer, expected a string");
    sf::find_setting(name).set(value);
  });
}

sf_status sf_get_setting(const char* name, const char** value) {
  return sf::guarded([&] {
    if (value == nullptr) sf::invalid("value", "got a null pointer, expected a place for the result");
    *value = sf::find_setting(name).value();
  });
}

const char* sf_cpu_isas() {
  static const auto& names = *new auto(sf::join_names(sf::cpu::isa_choices(), [](const char* name) { return name; }));
  return names.c_str();
}

const char* sf_cuda_images() {
  static const auto& names =
      *new auto(sf::join_names(sf::cuda::embedded_images(), [](const sf::cuda::Image& image) { return image.name; }));
  return names.c_str();
}
