// What one rank alone finds out (a bad sample, a full disk, a signal), all must act on at the same
// point, or they could not save together.
#pragma once

#include <functional>
#include <optional>

#include "comm/world.h"

namespace megalith {

class Consensus {
 public:
  explicit Consensus(World& world) : world_(world) {}

  // Runs `work`, which must not communicate. Its error is kept for the next vote, and until then
  // further work is skipped. A rank that is alone throws it at once.
  void attempt(const std::function<void()>& work);

  // Every rank calls this. Throws the lowest rank's kept error as a SharedError, or else returns
  // the sum of the values, which is exact for whole numbers.
  double vote(double value = 0);

  void together(const std::function<void()>& work) {
    attempt(work);
    vote();
  }

  // The interruption that any rank had seen by the last vote, or 0.
  int signal() const;

 private:
  [[noreturn]] void throw_first_error();

  World& world_;
  std::optional<Error> kept_;
  int signal_ = 0;
};

// Refuses unless every rank has the same facts, each a name and a value, and names one that
// differs.
void require_same(World& world, const std::vector<std::pair<std::string, std::string>>& facts);

}  // namespace megalith
