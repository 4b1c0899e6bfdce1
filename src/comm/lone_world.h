// The world of a rank that has no peer and no supervisor to say what became of it.
#pragma once

#include "comm/world.h"

namespace megalith {

// If the process crashes, it first prints the report that its peers would have made. Make only one.
class LoneWorld final : public DryWorld {
 public:
  LoneWorld();

  void note_step(int64_t step) override;
};

}  // namespace megalith
