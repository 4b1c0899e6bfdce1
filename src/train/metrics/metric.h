// A figure that an objective reports beside its loss.
#pragma once

#include <string>
#include <vector>

namespace megalith {

struct Metric {
  std::string name;  // In the metrics file and TensorBoard, as TRL spells it.
  double value = 0;
  std::string label;      // In the log. If it is empty, the log leaves the figure out.
  bool is_ratio = false;  // Of tokens to something else, so that its mean over tokens is harmonic.
};
using Metrics = std::vector<Metric>;

}  // namespace megalith
