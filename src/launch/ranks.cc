#include "launch/ranks.h"

#include <csignal>
#include <future>
#include <random>
#include <set>
#include <thread>

#include "backend/gpu_loader.h"
#include "base/caught.h"
#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "checkpoint/native/run_folder.h"
#include "comm/lone_world.h"
#include "comm/tcp_world.h"
#include "comm/transport/nccl_log.h"
#include "comm/transport/pipe.h"
#include "launch/elastic.h"
#include "launch/preflight.h"
#include "launch/supervisor.h"

namespace megalith {
namespace {

// Whether this rank prints the report. Our supervisor prints it for its node. Without a supervisor,
// the first surviving rank of each node does, or the first of the whole job if the nodes share a
// log and the coordinator is still alive.
bool prints_report(const Launcher& launcher, const Failure& failure) {
  const int rank = launcher.place.index;
  const bool one_log = launcher.merges_logs && failure.lost != 0;
  const int position = one_log ? rank : launcher.local_rank.value_or(rank);
  return position == 0 ? failure.lost != rank : position == 1 && failure.lost == rank - 1;
}

bool tell_supervisor(const RankRole& role, const Failure& failure) {
  return role.report_socket &&
         write_all(*role.report_socket, failure.as(MessageKind::kStop).encoded());
}

// The disk may be the cause of the hang, so this waits only so long for it. Returns nothing if it
// cannot tell, and an empty path if there is no checkpoint.
std::optional<fs::path> look_for_checkpoint(const std::string& save, int seconds) {
  std::packaged_task<std::optional<fs::path>()> look([save]() -> std::optional<fs::path> {
    try {
      return latest_checkpoint(save).value_or("");
    } catch (const std::exception&) {
      return std::nullopt;
    }
  });
  auto found = look.get_future();
  std::thread(std::move(look)).detach();
  return found.wait_for(std::chrono::seconds(seconds)) == std::future_status::ready ? found.get()
                                                                                    : std::nullopt;
}

std::string describe_last_checkpoint(const std::string& save) {
  const std::optional<fs::path> last = look_for_checkpoint(save, 1);
  return !last           ? ""
         : last->empty() ? ". There is no checkpoint yet"
                         : ". The last checkpoint is " + last->string();
}

// Each new checkpoint refills the budget of restarts. All the nodes see the same folder.
std::function<int64_t()> progress_in(const std::string& save, const LaunchConfig& launch) {
  if (launch.max_restarts == 0) return [] { return 0; };
  return [save] { return iteration_of(look_for_checkpoint(save, 10).value_or("")).value_or(0); };
}

void log_failure(const Failure& failure, int status, const std::string& save) {
  const bool ends_unsaved =
      !save.empty() && !failure.who.empty() && failure.status == Status::kFailed;
  failure.log(status, ends_unsaved ? describe_last_checkpoint(save) : "");
}

void print(const Launcher& launcher, const Failure& failure, int status, const std::string& save) {
  const bool turned_away = failure.cause == cause::kPortInUse;  // This may concern only this rank.
  if (turned_away || prints_report(launcher, failure)) log_failure(failure, status, save);
}

// Runs on the heartbeat's thread, so it must not read the environment, which the rank may be
// setting.
void report(const RankRole& role, const Failure& failure, const std::string& save = "") {
  if (!tell_supervisor(role, failure)) print(role.launcher, failure, int(failure.status), save);
}

void check_gpu_count(int ranks, int gpus) {
  if (ranks <= gpus) return;
  throw Error(
      Status::kRefused, cause::kDuplicateGpu,
      fmt::format("{} ranks on {} see {}, and NCCL needs one for each; start fewer, "
                  "check CUDA_VISIBLE_DEVICES, or share GPUs with --distributed-backend gloo",
                  ranks, host_name(), count_of(gpus, "GPU")));
}

Partition place_among(const std::vector<std::string>& keys, int rank) {
  const auto self = keys.begin() + rank;
  return {int(std::count(keys.begin(), self, *self)), int(std::ranges::count(keys, *self))};
}

// This rank's index among the ranks on its host that have the same `key`.
Partition among_alike(World& world, const std::string& key) {
  return place_among(world.gather(host_name() + '\n' + key), world.rank());
}

// A key that is equal for ranks that see the same GPUs. If Slurm gives each task its own GPU, every
// rank calls its GPU device 0.
std::string gpus_key() {
  Environment env = current_environment();
  const bool per_task = env.contains("SLURM_GPUS_PER_TASK") || env.contains("SLURM_GPU_BIND") ||
                        contains(env["SLURM_TRES_BIND"], "gpu");
  return fmt::format("{} {} {}", env["CUDA_VISIBLE_DEVICES"], env["NVIDIA_VISIBLE_DEVICES"],
                     per_task ? env["SLURM_LOCALID"] : "");
}

int usable_gpus(const CommonConfig& common) {
  return common.device == Device::kCpu ? 0 : gpu_count();
}

Transport choose_transport(const LaunchConfig& launch, int gpus) {
  return gpus > 0 && launch.nccl.value_or(true) ? Transport::kNccl : Transport::kGloo;
}

// Returns the number of nodes. Memory, disks and the port are checked later, when they are
// acquired.
int preflight(World& world, const Node& node, const LaunchConfig& launch,
              const CommonConfig& common, Transport transport) {
  const std::vector<std::string> nodes = world.gather(node_name());
  const Partition here = place_among(nodes, world.rank());
  const JobRequirements needs{.program = JobRequirements::Program::kMegalith,
                              .ranks = here.count,
                              .nodes = int(std::set(nodes.begin(), nodes.end()).size()),
                              .on_cpu = common.device == Device::kCpu,
                              .over_gloo = transport == Transport::kGloo,
                              .has_its_gpus = true};
  check_nodes(world, here.index == 0, node, needs, launch);
  return needs.nodes;
}

// Returns the callback to run once NCCL has chosen its network.
std::function<void()> listen_to_nccl(TcpWorld& world, const Node& node,
                                     const LaunchConfig& launch) {
  static NcclLog log(node.environment());
  return [&world, node, &launch] {
    try {
      check_network(log.network(), node, launch);
    } catch (const Error& error) {
      world.abort_job(error);
    }
  };
}

std::unique_ptr<Backend> take_share_of_node(TcpWorld& world, const RankRole& role,
                                            const LaunchConfig& launch, CommonConfig common) {
  const int same_affinity = among_alike(world, affinity_key()).count;
  share_cores(same_affinity, among_alike(world, cgroup_key()).count);

  const int gpus = usable_gpus(common);
  const Partition on_gpus = among_alike(world, gpus_key());
  const Transport transport = choose_transport(launch, gpus);
  if (launch.nccl == true && gpus == 0)
    warn_of("no-effect",
            "--distributed-backend nccl needs GPUs, and this job is on the CPU, so it uses Gloo");
  if (transport == Transport::kNccl) check_gpu_count(on_gpus.count, gpus);
  if (gpus > 0) common.gpu.ordinal = on_gpus.index % gpus;
  if (on_gpus.count < gpus && !launch.ranks_per_node && role.launcher.name != "megalith") {
    warn_of("slow",
            "only {} of the {} GPUs on {} have a rank; start more, or one on each node with "
            "--nproc-per-node {}",
            on_gpus.count, gpus, host_name(), gpus);
  }
  const Node node(launch.sysroot, current_environment());
  const bool spans_nodes = preflight(world, node, launch, common, transport) > 1;
  world.use(transport, transport == Transport::kNccl && spans_nodes
                           ? listen_to_nccl(world, node, launch)
                           : nullptr);
  // On one node NCCL's sockets stay on loopback, as ours do.
  if (role.rendezvous.reach == BindScope::kLoopback)
    setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);

  info("ranks: {} ({}), over {}", world.size(), role.launcher.name,
       transport == Transport::kNccl ? "NCCL"
                                     : fmt::format("Gloo by TCP on {}{}", world.network_name(),
                                                   gpus > 0 ? ", copied through host memory" : ""));
  return common.open();
}

int run_rank(RankRole role, const LaunchConfig& launch, const CommonConfig& common,
             const RankMain& main, const std::string& save) {
  set_log_quiet(role.rendezvous.place.index > 0);
  role.rendezvous.report = [&, kills = OomWatch()](Failure failure) {
    const bool died_here = failure.lost >= 0 && contains(failure.who, "(" + host_name() + ",");
    if (died_here && contains(failure.what, "SIGKILL") && kills.kernel_has_killed())
      kills.explain(SIGKILL, failure);
    report(role, failure, save);
  };
  std::optional<TcpWorld> world;
  try {
    world.emplace(role.rendezvous);
  } catch (const Error& error) {
    if (!tell_supervisor(role, Failure::of(error))) throw;
    return int(error.status());
  }
  world->announce_fatal_signals();
  std::unique_ptr<Backend> device;  // It outlives the failure report, since freeing it may block.
  try {
    device = take_share_of_node(*world, role, launch, common);
    const int status = main(*world, *device);
    world.reset();
    return status;
  } catch (const SharedError& error) {
    role.rendezvous.report(Failure::of(error));  // Before the last barrier lets any rank exit.
    world.reset();
    return int(error.status());
  } catch (...) {
    world->abort_job(caught_error());
  }
}

Program this_program() { return {fs::read_symlink("/proc/self/exe"), current_command()}; }

int run_node(const NodeRole& asked, const LaunchConfig& launch, const CommonConfig& common,
             const std::string& save, const std::function<bool(int)>& can_run = {}) {
  const int gpus = usable_gpus(common);
  if (choose_transport(launch, gpus) == Transport::kNccl) check_gpu_count(asked.ranks, gpus);
  std::optional<NodeRendezvous> nodes;
  if (launch.fewest_nodes && asked.node.count > 1)
    nodes.emplace(asked, int(*launch.fewest_nodes), can_run);
  const auto attempt = [&](int restart) {
    const auto [role, number] = nodes ? nodes->meet() : NodeRendezvous::Round{asked, restart};
    if (!role) {
      warn_of("slow", "this node is left over, since no more of them can share the global batch");
      return JobExit();
    }
    WorkerGroup workers = workers_of(*role);
    workers.set(kJobVariable,
                role->node.count == 1 ? fmt::format("{:x}", std::random_device()()) : role->job);
    workers.set(kRestartVariable, std::to_string(number));
    JobExit ending = supervise(this_program(), std::move(workers), role->timeout);
    if (ending.failure) {
      if (log_is_terminal()) set_status_line(" ");  // Rank 0 may have left a progress bar there.
      log_failure(*ending.failure, ending.status, save);
    }
    return ending;
  };
  return with_restarts(launch.max_restarts, attempt, progress_in(save, launch));
}

// Another launcher would end the job when a rank exits, so this process stays alive and runs the
// rank as its child.
int stand_in_for_rank(const RankRole& role, const LaunchConfig& launch, const std::string& save) {
  return with_restarts(
      launch.max_restarts,
      [&](int restart) {
        WorkerGroup workers{role.launcher.place.index, {current_environment()}};
        workers.set(kRestartVariable, std::to_string(restart));
        JobExit ending = supervise(this_program(), std::move(workers), role.rendezvous.timeout);
        if (ending.failure) print(role.launcher, *ending.failure, ending.status, save);
        return ending;
      },
      progress_in(save, launch));
}

int run_alone(const LaunchConfig& launch, const CommonConfig& common, const RankMain& main) {
  if (launch.nccl) info("no effect with one rank: --distributed-backend");
  LoneWorld world;
  preflight(world, Node(launch.sysroot, current_environment()), launch, common, Transport::kGloo);
  return main(world, *common.open());
}

}  // namespace

void silence_other_ranks() {
  const Environment env = current_environment();
  const auto launcher = find_launcher(env);
  set_log_quiet(env.contains(kReportVariable) || (launcher && launcher->place.index > 0));
}

int launch_ranks(const LaunchConfig& launch, const CommonConfig& common, const RankMain& main,
                 const std::string& save, const std::function<bool(int)>& can_run) {
  if (launch.fewest_nodes && !can_run)
    refuse("only `train` takes --nnodes MIN:MAX; give one number");
  const Environment env = current_environment();
  const ProcessRole role = choose_role(launch, env, [&] { return usable_gpus(common); });
  const bool restarts = launch.max_restarts > 0 && !env.contains(kReportVariable);
  if (const auto* rank = std::get_if<RankRole>(&role))
    return restarts ? stand_in_for_rank(*rank, launch, save)
                    : run_rank(*rank, launch, common, main, save);
  if (const auto* node = std::get_if<NodeRole>(&role))
    return run_node(*node, launch, common, save, can_run);
  return restarts ? run_node(lone_node(launch), launch, common, save)
                  : run_alone(launch, common, main);
}

void refuse_together(const Error& error) {
  // The rendezvous address may be among the flags that could not be parsed.
  const auto says_where = [](const std::string& word) { return word.starts_with("--master"); };
  if (std::ranges::any_of(current_command(), says_where)) return;
  const LaunchConfig brief{.timeout_minutes = 0.1};
  try {
    ProcessRole role = choose_role(brief, current_environment(), [] { return 0; });
    auto* rank = std::get_if<RankRole>(&role);
    if (!rank) return;
    rank->rendezvous.report = [&](const Failure& failure) {
      const bool never_joined =
          failure.cause == cause::kPortInUse || failure.cause == cause::kRendezvousTimeout;
      report(*rank, never_joined ? Failure::of(error) : failure);
    };
    TcpWorld(rank->rendezvous).abort_job(error);
  } catch (const Error&) {
    // Each rank then reports the error itself.
  }
}

}  // namespace megalith
