// Where a thread's time goes. While it has no timeline, which is nearly always, marks cost nothing.
#pragma once

#include <string>
#include <vector>

#include "base/progress.h"

namespace megalith {

struct Activity {
  std::string name;
  double flops = 0, bytes = 0;
};

class Timeline {
 public:
  struct Entry {
    Activity activity;
    double start = 0, seconds = 0;
  };

  // While one lives, this thread's marks go to the timeline.
  class Recording {
   public:
    explicit Recording(Timeline& timeline);
    Recording(const Recording&) = delete;
    ~Recording();
  };

  // Times its own life. One inside another is part of that, so entries never overlap.
  class Mark {
   public:
    explicit Mark(Activity activity);
    explicit Mark(const char* name) : Mark(Activity{is_recording() ? name : ""}) {}
    Mark(const Mark&) = delete;
    ~Mark();

   private:
    Timeline* timeline_;
  };

  static bool is_recording();

  double now() const { return clock_.seconds(); }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  Stopwatch clock_;
  std::vector<Entry> entries_;
};

}  // namespace megalith
