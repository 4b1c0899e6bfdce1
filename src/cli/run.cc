#include <random>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "cli/command.h"
#include "launch/preflight.h"
#include "launch/watch/watch.h"

namespace megalith {
namespace {

std::string new_log_folder() {
  std::string pattern = fs::path(text_variable(current_environment(), "TMPDIR").value_or("/tmp")) /
                        "megalith-run-XXXXXX";
  if (!mkdtemp(pattern.data()))
    refuse("cannot make {} for the ranks' logs; name a folder with --log-dir", pattern);
  return pattern;
}

// The command may be a launcher itself. torchrun's "2:4" gives a minimum and a maximum.
int nodes_named_in(const Values& command) {
  const Values words = split(join(command, "="), '=');
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    constexpr std::string_view kFlags[] = {"--nnodes", "--num_nodes", "--num_machines"};
    if (std::ranges::count(kFlags, words[i]) == 0) continue;
    const int64_t most = parse_integer(words[i + 1].substr(words[i + 1].find(':') + 1)).value_or(1);
    return int(std::clamp<int64_t>(most, 1, 1 << 16));
  }
  return 1;
}

class RunCommand final : public Command {
 public:
  Values take_words(Values words) override {
    const auto divide = std::ranges::find(words, "--");
    if (divide != words.end()) command_.assign(divide + 1, words.end());
    words.erase(divide, words.end());
    if (command_.empty() && !asks_for_help(words))
      refuse("put the command after --, as in `megalith run -- python train.py`");
    return words;
  }

  void declare(FlagTable& table) override {
    using enum WatchOptions::OnStall;
    add_node_flags(table, launch_);
    table
        .add("--max-restarts", launch_.max_restarts, {0, 1 << 16},
             "After a failure, run the command again, this many times")
        .alias("--max_restarts");
    table.begin_group("Watching");
    table.add("--stall-timeout", options_.stall_seconds, {0, 1e9},
              "After this many seconds without output, say what each process waits on; 0 is never");
    table.add_choice<WatchOptions::OnStall, WatchOptions::OnStall>(
        "--on-stall", options_.on_stall, {{"auto", kAuto}, {"report", kReport}, {"stop", kStop}},
        "Whether to end the job then (default auto: if it surely cannot go on)");
    table
        .add("--log-dir", "DIR", options_.log_folder,
             "For each rank's output (default a new one in TMPDIR)")
        .alias("--log_dir");
  }

  int run(const Settings&) override {
    if (launch_.fewest_nodes)
      refuse("only `train` takes --nnodes MIN:MAX; give one number, or use torchrun");
    const Program program = find_program(command_);
    ProcessRole role = choose_role(launch_, current_environment(), [] { return 1; });
    if (std::holds_alternative<Alone>(role)) role = lone_node(launch_);
    const auto* node = std::get_if<NodeRole>(&role);
    const JobRequirements needs = node ? needs_of(*node) : needs_of(std::get<RankRole>(role));
    check(needs, node ? 0 : std::get<RankRole>(role).launcher.local_rank.value_or(0));

    if (options_.log_folder.empty()) options_.log_folder = new_log_folder();
    before_start([&] { make_folders(options_.log_folder); });
    info("megalith: starting {}, whose output is kept in {}",
         count_of(node ? node->ranks : 1, "rank"), options_.log_folder);
    const std::string id = fmt::format("{:x}", std::random_device()());
    return with_restarts(launch_.max_restarts, [&](int restart) {
      WorkerGroup workers = node ? workers_of(*node) : workers_of(std::get<RankRole>(role));
      workers.set_default("TORCHELASTIC_RUN_ID", needs.nodes == 1 ? id : "none");
      if (launch_.max_restarts > 0 || node) {
        workers.set("TORCHELASTIC_RESTART_COUNT", std::to_string(restart));
        workers.set("TORCHELASTIC_MAX_RESTARTS", std::to_string(launch_.max_restarts));
      }
      if (node) workers.set("TORCHELASTIC_USE_AGENT_STORE", "False");
      add_defaults(workers);
      return watch(program, std::move(workers), options_);
    });
  }

 private:
  static JobRequirements needs_of(const NodeRole& role) {
    return {.ranks = role.ranks,
            .nodes = role.node.count,
            .master_address = role.master_address,
            .port = role.node.index == 0 && !role.port_may_be_held ? role.master_port : 0};
  }

  static JobRequirements needs_of(const RankRole& role) {
    const int ranks = role.launcher.local_size.value_or(1);
    return {.ranks = ranks,
            .nodes = int(ceil_div(role.launcher.place.count, ranks)),
            .has_its_gpus = true,
            .master_address = role.rendezvous.host};
  }

  // All of a launcher's ranks refuse in the same way, and only one prints warnings.
  void check(JobRequirements needs, int local_rank) {
    needs.program = JobRequirements::Program::kOther;
    needs.command = command_;
    if (const int nodes = nodes_named_in(command_); nodes > needs.nodes)
      needs.nodes = nodes, needs.master_address = "";
    const Node node(launch_.sysroot, current_environment());
    set_log_quiet(local_rank > 0);
    const Findings findings = examine(node, needs);
    enforce_findings(findings, launch_);
    set_log_quiet(false);
    if (std::ranges::count(findings, cause::kShmTooSmall, &Finding::cause) > 0)
      options_.about = ", with little room in /dev/shm";
    if (needs.nodes == 1) return;
    const int devices = count_rdma_devices(node).attached;
    has_rdma_ = devices > 0;
    options_.about += fmt::format(", nnodes={}{}", needs.nodes,
                                  has_rdma_ ? ", with " + count_of(devices, "RDMA device") : "");
  }

  void add_defaults(WorkerGroup& workers) const {
    workers.set_default("ROLE_NAME", "default");
    workers.set_default("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    workers.set_default("PYTHONUNBUFFERED", "1");  // Else a pipe would hold its lines back.
    workers.set_default("NCCL_DEBUG", has_rdma_ ? "INFO" : "WARN");  // INFO names the network.
    if (const int ranks = int(workers.ranks.size()); ranks > 1)
      workers.set_default("OMP_NUM_THREADS",
                          std::to_string(std::max(1, choose_threads({}).count / ranks)));
  }

  Values command_;
  LaunchConfig launch_;
  WatchOptions options_;
  bool has_rdma_ = false;
};

}  // namespace

std::unique_ptr<Command> make_run_command() { return std::make_unique<RunCommand>(); }

}  // namespace megalith
