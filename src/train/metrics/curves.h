// DIR/curves.svg: a picture of a run's curves. The file also holds its points, from which a resumed
// run goes on.
#pragma once

#include <map>

#include "base/file.h"

namespace megalith {

class Curves {
 public:
  // It keeps the file's points up to step `start`.
  Curves(fs::path path, int64_t start);

  // `name` is as in the metrics file. One that no panel shows is ignored.
  void add(const std::string& name, int64_t step, double value);
  void write();  // A failure only warns.

  // The mean of `count` values, the last of which was at `step`.
  struct Point {
    int64_t step = 0, count = 1;
    double value = 0;
  };
  using Series = std::map<std::string, std::vector<Point>>;

 private:
  fs::path path_;
  Series series_;
  bool has_warned_ = false;
};

// The points in such a file's text, or none if it is not ours.
Curves::Series read_curves(std::string_view svg);
std::string draw_curves(const Curves::Series& series);

}  // namespace megalith
