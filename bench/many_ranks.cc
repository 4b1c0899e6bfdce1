// Runs a job of many ranks as threads, with the real coordinator, heartbeats and collectives, and
// prints what each stage costs. Usage: many_ranks RANKS
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "base/strings.h"
#include "comm/control/coordinator.h"
#include "comm/transport/host_collectives.h"

namespace megalith {
namespace {

constexpr int kRanksInProcess = 128, kIdleSeconds = 5;

// One host has too few ports for Gloo's connections among thousands of ranks. These exchange their
// addresses as Gloo's do, and then pass their data through the coordinator too.
class RelayedConnections final : public Connections {
 public:
  RelayedConnections(Partition place, Heartbeat& heartbeat)
      : membership_{.place = place}, heartbeat_(heartbeat) {}

  const Membership& membership() const override { return membership_; }
  size_t count() const { return peers_.size(); }

  void connect(std::vector<int> peers) override {
    std::erase_if(peers, [&](int peer) { return !peers_.emplace(peer, Counts()).second; });
    for (const int peer : peers) send(peer, "an address");
    for (const int peer : peers) receive(peer);
  }

  void transfer(const collective::SendRecv& exchange, uint64_t, uint64_t) override {
    const auto& [out, to, in, from] = exchange;
    if (out) send(to, {out.data<char>(), size_t(out.bytes())});
    if (in) std::memcpy(in.data<char>(), receive(from).data(), in.bytes());
  }

 private:
  void send(int to, std::string_view bytes) {
    heartbeat_.post(to, fmt::format("{} {}", heartbeat_.rank(), peers_.at(to).sent++), bytes);
  }
  std::string receive(int from) {
    return heartbeat_.collect(fmt::format("{} {}", from, peers_.at(from).received++));
  }

  struct Counts {
    int sent = 0, received = 0;
  };
  Membership membership_;
  Heartbeat& heartbeat_;
  std::map<int, Counts> peers_;
};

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
  const Rendezvous rendezvous{
      .place = {rank, size}, .ports = {port}, .id = "bench", .report = report};
  const auto coordinator = rank == 0 ? std::make_unique<Coordinator>(rendezvous) : nullptr;
  Heartbeat heartbeat(rendezvous, find_coordinator(rendezvous));
  RelayedConnections connections(rendezvous.place, heartbeat);
  HostCollectives collectives(connections);
  const auto vote = [&] {
    float ballot = 1;
    collectives.run(collective::AllReduce{Tensor::on_host(&ballot, DType::kF32, 1)});
    MEGALITH_CHECK(ballot == float(size));
  };
  vote();
  note("the start");
  std::this_thread::sleep_for(std::chrono::seconds(kIdleSeconds));
  note("heartbeats");
  vote();
  note("a save's vote");
  if (rank == 0) fmt::print("rank 0's peers: {}\n", connections.count());
  std::this_thread::sleep_for(std::chrono::seconds(1));  // For the others to finish their votes.
  clock = {};
  if (rank == size - 1) raise(SIGKILL);
  while (true) pause();
}

}  // namespace
}  // namespace megalith

int main(int count, char** words) {
  using namespace megalith;
  const int size = count == 2 ? int(parse_integer(words[1]).value_or(0)) : 0;
  if (size < 3) return 2;
  raise_limits();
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
