// The coordinator and the routes of a job of thousands of ranks.
#include <sys/resource.h>

#include "comm/control/coordinator.h"
#include "comm/topology.h"
#include "support/helpers.h"

namespace megalith {
namespace {

TEST(Topology, EveryRankIsReachedOverConnectionsThatExist) {
  for (const int size : {2, 17, 24, 100, 1000, 4096}) {
    const auto bits = int(std::bit_width(unsigned(size - 1)));
    for (int from = 0; from < size; from += 1 + size / 50) {
      for (const int peer : usual_peers(from, size))
        ASSERT_THAT(usual_peers(peer, size), testing::Contains(from));
      ASSERT_LE(std::ssize(usual_peers(from, size)), size > kMostInFullMesh ? 2 + bits : 32);
      for (int to = size - 1; to >= 0; to -= 1 + size / 40) {
        for (int at = from, hops = 0; at != to; at = next_hop(at, to, size)) {
          ASSERT_THAT(usual_peers(at, size), testing::Contains(next_hop(at, to, size)));
          ASSERT_LE(++hops, bits);
        }
      }
    }
  }
}

TEST(Coordinator, HoldsThousandsOfRanksAndNamesTheOneThatDies) {
  raise_limits();
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  const int size = int(std::min<rlim_t>(4096, files.rlim_cur / 2 - 200));
  Rendezvous rendezvous{.place = {0, size}, .ports = {0}, .id = "many"};
  const Coordinator coordinator(rendezvous);
  std::vector<std::optional<Channel>> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(find_coordinator({.ports = {coordinator.port()}, .id = "many"}));
    ranks.back()->send(
        Message(MessageKind::kHello, "", size, rank, rendezvous.version, "host", rank));
  }
  const auto await = [&](Channel& channel, MessageKind kind) {
    for (const Stopwatch clock; clock.seconds() < 60;) {
      if (const auto message = channel.receive()) {
        if (message->kind == kind) return *message;
        continue;
      }
      pollfd interest = channel.interest();
      await_any({&interest, 1}, 1);
    }
    throw std::runtime_error("no message came");
  };
  for (auto& rank : ranks) await(*rank, MessageKind::kWelcome);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank]->send(Message(MessageKind::kStatus, 7, "a vote", 0, 0, 0, 0, 0, 0));
    ranks[rank]->send(Message(MessageKind::kStoreValue, (rank + 1) % size, "address", rank));
  }
  for (int rank = 0; rank < size; ++rank)
    ASSERT_EQ(await(*ranks[rank], MessageKind::kStoreValue).number(2), (rank + size - 1) % size);

  ranks[size / 2].reset();
  for (auto& rank : ranks) {
    if (!rank) continue;
    ASSERT_EQ(Failure::from(await(*rank, MessageKind::kStop)).lost, size / 2);
  }
}

}  // namespace
}  // namespace megalith
