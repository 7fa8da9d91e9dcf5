// Turns a C entry point into a Python function, from a table of its argument struct's fields:
//
//     using Args = sf_thing_args;
//     const Entry thing("thing", sf_thing_plan, sf_thing,
//                       {input("x", &Args::x), output("y", &Args::y), value("gain", &Args::gain)});
//
// gives _native.thing(framework, x, y, gain). Arguments are positional, and None leaves a field zero. In a call with
// fewer arguments than that, each tuple stands for a run of fields, which spares Python joining them. The first field
// is a tensor that decides the device. `framework` is a seqfuse.frameworks.Framework: it supplies the stream, the
// thread count and the workspace, and copies an input whose layout the kernel cannot read.
#pragma once

#include <seqfuse/core.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <vector>

#include "object.hpp"

namespace sf::python {

struct Field {
  enum Kind : uint8_t { kInput, kOutput, kCheckpoints, kInteger, kReal };

  const char* name;
  Kind kind;
  size_t offset;
};

template <class Args, class Type>
Field field(const char* name, Field::Kind kind, Type Args::* member) {
  const Args args{};
  const auto offset = reinterpret_cast<const char*>(&(args.*member)) - reinterpret_cast<const char*>(&args);
  return {name, kind, static_cast<size_t>(offset)};
}

template <class Args>
Field input(const char* name, const DLTensor* Args::* member) {
  return field(name, Field::kInput, member);
}

// A tensor that the call writes, or updates in place. It is never copied.
template <class Args>
Field output(const char* name, const DLTensor* Args::* member) {
  return field(name, Field::kOutput, member);
}

// A forward pass's checkpoints, whose size only the plan knows. Given True, the function allocates them and
// returns them.
template <class Args>
Field checkpoints(const DLTensor* Args::* member) {
  return field("checkpoints", Field::kCheckpoints, member);
}

template <class Args>
Field value(const char* name, int64_t Args::* member) {
  return field(name, Field::kInteger, member);
}

template <class Args>
Field value(const char* name, double Args::* member) {
  return field(name, Field::kReal, member);
}

// Define one at namespace scope; the module finds it when it is imported.
struct Entry {
  static constexpr size_t kMaxFields = 48;

  template <class Args>
  Entry(const char* function_name, sf_status (*plan_call)(const Args*, const sf_context*, sf_plan*),
        sf_status (*run_call)(const Args*, const sf_context*), std::initializer_list<Field> arguments)
      : name(function_name),
        struct_size(sizeof(Args)),
        fields(arguments),
        plan([=](const void* args, const sf_context* context, sf_plan* result) {
          return plan_call(static_cast<const Args*>(args), context, result);
        }),
        run([=](const void* args, const sf_context* context) {
          return run_call(static_cast<const Args*>(args), context);
        }) {
    static_assert(sizeof(Args) <= (kMaxFields + 1) * sizeof(int64_t));
    all().push_back(this);
  }

  static std::vector<const Entry*>& all();

  const char* name;
  size_t struct_size;
  std::vector<Field> fields;
  std::function<sf_status(const void*, const sf_context*, sf_plan*)> plan;
  std::function<sf_status(const void*, const sf_context*)> run;
};

// Plans and runs the entry point on (framework, *fields). Returns the checkpoints, or None.
Object call(const Entry& entry, PyObject* const* arguments, Py_ssize_t count);

// Checks and plans (framework, *fields), and runs nothing. Returns (flops, bytes).
Object work(const Entry& entry, PyObject* const* arguments, Py_ssize_t count);

// Call it when a setting changes, and with it the sizes that plans ask for.
void forget_plans();

// Once a call is planned, observer(op, kernel, reason, flops, bytes, workspace_bytes, copied_arguments, fields) is
// called, with the fields as a dict. It returns a function to call after a successful launch, or None to launch
// nothing. An observer of None stops that.
void set_observer(PyObject* observer);

// Each call is first offered to detour(op, framework, fields), with the fields as a dict. It returns the call's result,
// or NotImplemented to leave the call to the library. A detour of None stops that.
void set_detour(PyObject* detour);

// Raises the Python exception that stands for a status other than SF_OK.
void check(sf_status status);

}  // namespace sf::python
