// Lets a file add its own functions to jax_ops._bridge:
//
//   const Extension extension([](nanobind::module_& m) { m.def(...); });
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace jo::bridge {

struct Extension {
  using Define = void (*)(nanobind::module_&);

  explicit Extension(Define define) { all().push_back(define); }

  static std::vector<Define>& all() {
    static std::vector<Define> defines;
    return defines;
  }
};

}  // namespace jo::bridge
