// Keeps what a start derives from documents: tokens, sample orders and the results of checks. The
// ranks divide that work, and a later start finds it done.
#pragma once

#include <atomic>
#include <map>
#include <set>

#include "comm/world.h"
#include "data/file_stamp.h"

namespace megalith {

// The folder under --save that serves if there is no --data-cache-path.
inline constexpr std::string_view kCacheName = "data-cache";

// Every rank of the world makes the same calls.
class DataCache {
 public:
  static constexpr int64_t kWorthKeeping = 8 << 20;  // Bytes. Less takes no time to make again.

  struct Options {
    fs::path folder;        // If it is empty, several ranks share a temporary one.
    bool is_named = false;  // By the user, so it takes small files too, and other jobs may use it.
    bool writes = true;
  };
  DataCache(Options options, World& world);
  DataCache(const DataCache&) = delete;
  ~DataCache();

  // Whether work on this many bytes is worth keeping. If not, each rank does it for itself.
  bool keeps(int64_t bytes) const;
  const Options& options() const { return options_; }
  bool is_temporary() const { return is_temporary_; }
  int ranks_on_node() const { return on_node_.count; }
  fs::path path_of(const std::string& name);

  // Returns a line of text about each set of files. `compute` runs only if a set has changed.
  // `settings` has all else that each line depends on.
  std::vector<std::string> remember(std::span<const FileStamp> files,
                                    std::span<const std::string> settings,
                                    const std::function<std::string(size_t)>& compute);

  struct Work {
    std::string label;           // For a progress bar, if it is not empty.
    std::vector<int64_t> sizes;  // Of each item, in the units that `run` adds to `done`.
    int threads = 1;
    std::function<bool(size_t)> is_done;
    std::function<void(size_t, std::atomic<int64_t>& done)> run;
  };
  // Does the items that are not done. If the nodes share no disk, each ends up with all of them.
  void build(const Work& work);

  // For a folder that belongs to one run: deletes the files that this start has not used.
  void prune() const;

 private:
  void run_share(const Work& work, Partition share);
  void write_notes();

  Options options_;
  World& world_;
  Partition on_node_;
  bool is_temporary_ = false;
  std::map<std::string, std::string> notes_;
  std::set<std::string> used_;
};

}  // namespace megalith
