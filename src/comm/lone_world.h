// The world of a single rank that has no peer or supervisor to report its crash.
#pragma once

#include "base/file.h"
#include "comm/world.h"

namespace megalith {

// If the process crashes or is killed, this prints the report that a peer would have made. Create
// only one, before the process takes its memory.
class LoneWorld final : public DryWorld {
 public:
  LoneWorld();
  ~LoneWorld() override;

  void note_step(int64_t step) override;

 private:
  Descriptor alive_;  // A pipe whose end the watcher waits for.
  int watcher_ = -1;
};

}  // namespace megalith
