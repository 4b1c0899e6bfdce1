// Agreement among the ranks on errors, signals and settings.
#pragma once

#include <functional>
#include <optional>

#include "comm/world.h"

namespace megalith {

// Shares what only one rank has seen (a bad sample, a full disk, a signal). All ranks must react at
// the same point, or they could not save a checkpoint together.
class Consensus {
 public:
  explicit Consensus(World& world) : world_(world) {}

  // Runs `work`, which must not communicate. An error is kept for the next vote, and further work
  // is skipped until then. In a job of one rank the error is thrown at once.
  void attempt(const std::function<void()>& work);

  // Every rank calls this. Throws the lowest rank's kept error as a SharedError, or else returns
  // the sum of the values, which is exact for whole numbers.
  double vote(double value = 0);

  void together(const std::function<void()>& work) {
    attempt(work);
    vote();
  }

  World& world() const { return world_; }

  // The stop signal that any rank had received by the last vote, or 0.
  int signal() const;

 private:
  [[noreturn]] void throw_first_error();

  World& world_;
  std::optional<Error> pending_error_;
  int signal_ = 0;
};

// Throws unless every rank has the same (name, value) pairs. The error names one that differs.
void require_same(World& world, const std::vector<std::pair<std::string, std::string>>& facts);

}  // namespace megalith
