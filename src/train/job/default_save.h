// Where a run that was given no --save keeps its checkpoint.
#pragma once

#include "base/file.h"

namespace megalith {

struct Job;

// A new folder, which is removed again if the run ends with no checkpoint in it.
class DefaultSave {
 public:
  // Takes the first place that every rank can write a checkpoint to, and makes it the job's --save.
  // Refuses if there is none. Every rank calls this. A job that is only checked creates nothing.
  explicit DefaultSave(Job& job);
  DefaultSave(const DefaultSave&) = delete;
  ~DefaultSave() { remove_if_unused(); }

 private:
  void settle_in(const fs::path& place, Job& job);
  void remove_if_unused();

  fs::path created_;  // Only on rank 0.
};

}  // namespace megalith
