// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace megalith {

struct ThreadCount {
  int count = 1;
  std::string source;  // Where the number came from, for the log.
};

// `requested` (--threads), else OMP_NUM_THREADS, else the cores that affinity and cgroups grant.
ThreadCount choose_threads(std::optional<int64_t> requested);

// Bytes that can be taken without swapping or crossing a cgroup's limit.
int64_t available_memory();

}  // namespace megalith
