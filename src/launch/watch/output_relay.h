// Captures the output of the ranks that `run` starts.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/os/process.h"
#include "diagnose/logs/diagnosis.h"

namespace megalith {

// Forwards the output of a node's ranks unchanged, saves it in a log for each rank, and scans it
// for known errors. It has its own thread, so that a slow reader does not block supervision.
class OutputRelay {
 public:
  OutputRelay(const fs::path& folder, int first_rank, int count);
  ~OutputRelay();  // Forwards the remaining output.

  Streams streams(int local_rank) const;
  void start();  // Call this once the ranks have been started with their streams.

  // Waits briefly until the output so far has been processed.
  void settle();
  // Appends a line of our own to a rank's log.
  void note(int local_rank, const std::string& line);

  // A counter that changes with every output, and also while our own output is blocked.
  int64_t activity() { return activity_ += writing_; }
  std::string log_name(int local_rank) const { return ranks_[local_rank].path; }
  bool only_peer_errors(int local_rank);  // Whether all its errors only report a peer's failure.
  Diagnosis diagnosis();
  std::vector<Finding> new_degradations();

 private:
  struct Rank {
    std::string path;
    Descriptor file;
    Log* log = nullptr;
  };
  struct Stream {
    Rank* rank;
    int target;
    Descriptor far, near;
    std::string held;  // An incomplete line.
  };

  void serve(const std::stop_token& stop);
  bool pump(Stream& stream);
  void pass_on(Stream& stream, size_t count);
  void keep(Rank& rank, std::string_view text);

  std::vector<Rank> ranks_;
  std::vector<Stream> streams_;  // Two for each rank.
  std::atomic<int64_t> activity_ = 0, idle_rounds_ = 0;
  std::atomic<bool> writing_ = false;

  std::mutex mutex_;  // Guards the files and the members below.
  LogReader reader_;
  int64_t news_ = 0;
  std::vector<std::string> flagged_;
  std::jthread thread_;
};

}  // namespace megalith
