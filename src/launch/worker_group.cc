#include "launch/worker_group.h"

#include "base/log.h"

namespace megalith {
namespace {

// Every node must reach the same answer, so this uses only what all of them are told.
bool would_recur(const Failure& failure) {
  constexpr std::string_view kLasting[] = {cause::kNonFiniteLoss, cause::kDiskFull,
                                           cause::kReadOnlyFs, cause::kGpuOom,
                                           cause::kCollectiveMismatch};
  return failure.status == Status::kRefused || std::ranges::count(kLasting, failure.cause) > 0;
}

}  // namespace

void WorkerGroup::set(const std::string& name, const std::string& value) {
  for (Environment& rank : ranks) rank[name] = value;
}

void WorkerGroup::set_default(const std::string& name, const std::string& value) {
  for (Environment& rank : ranks) rank.emplace(name, value);
}

WorkerGroup workers_of(const NodeRole& role) {
  WorkerGroup workers{.first_rank = role.node.index * role.ranks};
  int port = role.master_port;
  if (role.node.index == 0 && !role.port_may_be_held) {
    std::optional<Descriptor> bound = bind_port(port, BindScope::kLoopback);
    if (!bound) refuse_port(port);
    port = local_endpoint(*bound).port;
    workers.reservation = std::move(*bound);
  }
  for (int local = 0; local < role.ranks; ++local) {
    Environment& env = workers.ranks.emplace_back(current_environment());
    for (const auto& [name, value] : {std::pair("RANK", workers.first_rank + local),
                                      {"ROLE_RANK", workers.first_rank + local},
                                      {"WORLD_SIZE", role.node.count * role.ranks},
                                      {"ROLE_WORLD_SIZE", role.node.count * role.ranks},
                                      {"LOCAL_RANK", local},
                                      {"LOCAL_WORLD_SIZE", role.ranks},
                                      {"GROUP_RANK", role.node.index},
                                      {"GROUP_WORLD_SIZE", role.node.count},
                                      {"MASTER_PORT", port}}) {
      env[name] = std::to_string(value);
    }
  }
  workers.set("MASTER_ADDR", role.master_address);
  return workers;
}

WorkerGroup workers_of(const RankRole& role) {
  const Launcher& launcher = role.launcher;
  WorkerGroup workers{.first_rank = launcher.place.index, .ranks = {current_environment()}};
  workers.set("RANK", std::to_string(launcher.place.index));
  workers.set("WORLD_SIZE", std::to_string(launcher.place.count));
  workers.set_default("LOCAL_RANK", std::to_string(launcher.local_rank.value_or(0)));
  if (launcher.local_size) workers.set("LOCAL_WORLD_SIZE", std::to_string(*launcher.local_size));
  workers.set("MASTER_ADDR", role.rendezvous.host);
  if (!launcher.holds_port) workers.set("MASTER_PORT", std::to_string(role.rendezvous.ports[0]));
  return workers;
}

int with_restarts(int64_t most, const std::function<JobExit(int restart)>& attempt,
                  const std::function<int64_t()>& progress) {
  for (int64_t restart = 0, spent = 0, reached = progress();; ++restart) {
    const JobExit ending = attempt(int(restart));
    if (!ending.failure || ending.interrupted || most == 0) return ending.status;
    if (const int64_t now = progress(); now > std::exchange(reached, std::max(reached, now)))
      spent = 0;
    if (spent == most || would_recur(*ending.failure)) {
      info("no restart, as {}", spent == most ? fmt::format("--max-restarts {} is spent", most)
                                              : "the same would happen again");
      return ending.status;
    }
    info("restart {} of {}", ++spent, most);
  }
}

}  // namespace megalith
