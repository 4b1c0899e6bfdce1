// Runs a job of many ranks as threads, with the real coordinator, heartbeats and Gloo connections,
// and prints what each stage costs. Usage: many_ranks RANKS
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/strings.h"
#include "comm/consensus.h"
#include "comm/tcp_world.h"

namespace megalith {
namespace {

constexpr int kRanksInProcess = 128, kIdleSeconds = 5;

double coordinator_seconds() {
  for (const std::string& id : names_in("/proc/self/task")) {
    const fs::path task = "/proc/self/task/" + id;
    if (peek_file(task / "comm") == "coordinator\n")
      return std::stod(peek_file(task / "schedstat")) / 1e9;
  }
  return 0;
}

// Rank 0 and the last rank each have a process to themselves: one to be measured, and one to die.
void run_rank(int rank, int size, int port) {
  Stopwatch clock;
  double used = 0;
  const auto note = [&](std::string_view stage) {
    if (rank > 0) return;
    const double now = coordinator_seconds();
    fmt::print("{}: {:.3f} s, and {:.3f} s of the coordinator's CPU time\n", stage, clock.seconds(),
               now - used);
    std::fflush(stdout);
    used = now;
    clock = {};
  };
  const auto report = [&](const Failure& failure) {
    if (rank == 0)
      fmt::print("a death: rank {} is named after {:.3f} s\n", failure.lost, clock.seconds());
    std::fflush(stdout);
  };
  TcpWorld world({.place = {rank, size}, .ports = {port}, .id = "bench", .report = report});
  const std::unique_ptr<World> saving = world.for_background("save");
  Consensus consensus(*saving);
  consensus.vote();
  note("the start");
  std::this_thread::sleep_for(std::chrono::seconds(kIdleSeconds));
  note("heartbeats");
  consensus.vote();
  clock = {};
  MEGALITH_CHECK(consensus.vote(1) == size);
  note("a save's vote");
  if (rank == 0) fmt::print("rank 0's open files: {}\n", names_in("/proc/self/fd").size());
  if (rank == size - 1) raise(SIGKILL);
  while (true) pause();
}

}  // namespace
}  // namespace megalith

int main(int count, char** words) {
  using namespace megalith;
  const int size = count == 2 ? int(parse_integer(words[1]).value_or(0)) : 0;
  if (size < 3) return 2;
  const Descriptor reservation = bind_port(0, BindScope::kLoopback).value();
  const int port = local_endpoint(reservation).port;
  for (int first = 0, end = 1; first < size;
       first = end, end = std::clamp(size - 1, first + 1, first + kRanksInProcess)) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::vector<std::jthread> threads;
    threads.reserve(end - first);
    for (int rank = first; rank < end; ++rank) threads.emplace_back(run_rank, rank, size, port);
    return 0;
  }
  while (wait(nullptr) > 0) {
  }
}
