#pragma once

#include <cstdint>
#include <string_view>

#include "base/file.h"

namespace megalith {

// A new TensorBoard event file in `folder`. Each scalar is on disk when add() returns.
class EventWriter {
 public:
  // TensorBoard drops what earlier files in the folder say of `first_step` and later, so a resumed
  // run draws one curve.
  EventWriter(const fs::path& folder, int64_t first_step);

  void add(std::string_view tag, int64_t step, double value);

 private:
  FileWriter file_;
};

}  // namespace megalith
