#include "launch/role.h"

#include <fstream>

#include "base/log.h"
#include "base/strings.h"
#include "launch/hosts.h"

namespace megalith {
namespace {

// We have no ssh, so the user starts each node.
[[noreturn]] void refuse_hosts(const LaunchConfig& config, const std::vector<Host>& hosts) {
  constexpr size_t kMostLines = 8;
  const auto named = [](std::string word) {
    std::ranges::replace(word, '_', '-');
    return split(word, '=')[0];
  };
  const Values replaced = {"--hostfile", "--nnodes", "--node-rank", "--nproc-per-node",
                           "--master-addr"};
  Values command;
  const Values words = current_command();
  for (size_t i = 0; i < words.size(); ++i) {
    if (std::ranges::count(replaced, named(words[i])) == 0) {
      command.push_back(shell_quoted(words[i]));
    } else if (words[i].find('=') == std::string::npos) {
      ++i;
    }
  }
  const int slots = std::ranges::min(hosts, {}, &Host::slots).slots;
  std::string lines;
  for (size_t node = 0; node < std::min(hosts.size(), kMostLines); ++node) {
    lines +=
        in_lines("\n") +
        fmt::format(
            "on {}: {} --nnodes {} --node-rank {} --nproc-per-node {} --master-addr {}",
            hosts[node].name, join(command, " "), hosts.size(), node,
            config.ranks_per_node.value_or(slots),
            shell_quoted(config.master_address.empty() ? hosts[0].name : config.master_address));
  }
  refuse(
      "{} lists {} hosts, and Megalith starts ranks only on this one; give the file to `mpirun "
      "--hostfile` or `deepspeed --no_python --hostfile`, or run these:{}{}",
      config.hostfile, hosts.size(), lines,
      hosts.size() > kMostLines ? in_lines("\nand so on") : "");
}

std::optional<int64_t> slots_here(const LaunchConfig& config) {
  if (config.hostfile.empty()) return std::nullopt;
  const std::vector<Host> hosts = read_hostfile(config.hostfile);
  if (hosts.size() > 1) refuse_hosts(config, hosts);
  return hosts[0].slots;
}

std::string master_address(const LaunchConfig& config, const Environment& env,
                           const std::optional<Launcher>& launcher) {
  // Our own supervisor knows better than the flag, since an elastic job may have lost that node.
  if (!config.master_address.empty() && !(config.fewest_nodes && env.contains(kJobVariable)))
    return config.master_address;
  if (const auto address = text_variable(env, "MASTER_ADDR")) return *address;
  if (const auto address = text_variable(env, "PET_MASTER_ADDR")) return *address;
  if (launcher && !launcher->node_names.empty()) return launcher->node_names[0];
  refuse(
      "the job may span several nodes, and nothing says where the first is; add --master-addr "
      "HOST, or set MASTER_ADDR");
}

std::optional<int> master_port(const LaunchConfig& config, const Environment& env) {
  if (config.master_port) return int(*config.master_port);
  if (const auto port = integer_variable(env, "MASTER_PORT", 1, 65535)) return port;
  return integer_variable(env, "PET_MASTER_PORT", 1, 65535);
}

// Kubeflow tells the first pod that the master is localhost, though other pods must reach it.
bool only_loopback(const std::string& address, const Environment& env) {
  return is_loopback(address) ||
         (address == "localhost" && !env.contains("KUBERNETES_SERVICE_HOST"));
}

void check_agrees(std::string_view flag, std::optional<int64_t> given, std::optional<int> known,
                  const Launcher& launcher) {
  if (!given || !known || *given == *known) return;
  refuse("{} {} contradicts the {} of the launcher ({}); leave the flag out", flag, *given, *known,
         launcher.name);
}

RankRole as_rank(const LaunchConfig& config, const Environment& env, Launcher launcher) {
  const int size = launcher.place.count;
  if (!launcher.local_rank && config.local_rank >= 0) launcher.local_rank = config.local_rank;
  check_agrees("--nproc-per-node", config.ranks_per_node, launcher.local_size, launcher);
  if (launcher.local_size && size % *launcher.local_size == 0 && !config.fewest_nodes) {
    check_agrees("--nnodes", config.nodes, size / *launcher.local_size, launcher);
  }

  Rendezvous rendezvous{.place = launcher.place,
                        .job = launcher.job,
                        .timeout = config.timeout_minutes * 60,
                        .node_names = launcher.node_names};
  if (launcher.local_size != size) {
    rendezvous.host = master_address(config, env, launcher);
    rendezvous.reach =
        only_loopback(rendezvous.host, env) ? BindScope::kLoopback : BindScope::kEverywhere;
    rendezvous.ranks_per_node = launcher.local_size.value_or(0);
  }

  // A port that the user chose must be used as given. A launcher may itself be listening on the
  // port that it names.
  const std::optional<int> port = master_port(config, env);
  const bool by_name = !port && !launcher.job.empty();
  rendezvous.id =
      by_name ? "job " + launcher.job : fmt::format("port {}", port.value_or(kUsualPort));
  if (!by_name && (config.master_port || !launcher.holds_port)) {
    rendezvous.ports = {port.value_or(kUsualPort)};
  }
  if (launcher.holds_port || !config.master_port) {
    std::ranges::copy(spare_ports(rendezvous.id), std::back_inserter(rendezvous.ports));
  }
  // A rank that restarts quickly must not connect to the previous attempt, which may still be
  // ending.
  if (const auto restart = integer_variable(env, kRestartVariable, 0); restart > 0)
    rendezvous.id += fmt::format(", restart {}", *restart);
  return {std::move(rendezvous), std::move(launcher), integer_variable(env, kReportVariable, 0)};
}

}  // namespace

ProcessRole choose_role(const LaunchConfig& config, const Environment& env,
                        const std::function<int()>& gpus) {
  const std::optional<Launcher> launcher = find_launcher(env);
  if (launcher && env.contains(kJobVariable)) return as_rank(config, env, *launcher);
  if (launcher && !config.hostfile.empty()) info("no effect under a launcher: --hostfile");

  if (config.fewest_nodes && launcher && launcher->local_size > 1) {
    refuse(
        "--nnodes MIN:MAX needs Megalith to start each node's ranks, and {} has started them; "
        "start "
        "one process on each node, or give the range to torchrun",
        launcher->name);
  }
  // If the launcher started one process on each node and the flags ask for ranks per node, each
  // process acts as its node's launcher.
  if (launcher && launcher->place.count > 1 && !launcher->starts_nodes && !config.fewest_nodes &&
      (config.ranks_per_node <= 1 || launcher->local_size > 1)) {
    return as_rank(config, env, *launcher);
  }

  std::optional<int64_t> ranks = config.ranks_per_node;
  if (const auto slots = launcher ? std::nullopt : slots_here(config); !ranks) ranks = slots;
  if (!ranks && launcher && (launcher->starts_nodes || !config.fewest_nodes))
    ranks = launcher->starts_nodes ? launcher->ranks_per_node : 1;
  NodeRole role{.ranks = int(ranks ? *ranks : std::max(1, gpus())),
                .timeout = config.timeout_minutes * 60};
  if (launcher && launcher->place.count > 1) {
    const int64_t count = launcher->place.count;
    check_agrees("--nnodes",
                 config.fewest_nodes ? std::clamp(count, *config.fewest_nodes, config.nodes.value())
                                     : config.nodes,
                 launcher->place.count, *launcher);
    check_agrees("--node-rank", config.node_rank, launcher->place.index, *launcher);
    role.node = launcher->place;
    role.job = launcher->job;
    role.port_may_be_held = !config.master_port;
  } else {
    role.node = {int(config.node_rank.value_or(0)), int(config.nodes.value_or(1))};
    if (role.node.count > 1 && !config.node_rank) {
      refuse("--nnodes {} needs --node-rank, from 0 to {}, on each node", role.node.count,
             role.node.count - 1);
    }
    if (role.node.index >= role.node.count) {
      refuse("--node-rank {} needs --nnodes above it, and that is {}; nodes count from 0",
             role.node.index, role.node.count);
    }
  }

  if (role.node.count > 1) {
    role.master_address = master_address(config, env, launcher);
    role.master_port =
        master_port(config, env).value_or(role.job.empty() ? kUsualPort : spare_ports(role.job)[0]);
    return role;
  }
  if (const auto tasks = parse_integer(text_variable(env, "SLURM_NTASKS").value_or(""));
      !launcher && !config.ranks_per_node && tasks > role.ranks) {
    warn_of(
        "slow",
        "Slurm granted {} tasks, and this job has {} here; put `srun` before the command to use "
        "all",
        *tasks, role.ranks);
  }
  if (role.ranks == 1) return Alone{};
  role.master_address = "127.0.0.1";
  role.master_port = int(config.master_port.value_or(0));
  return role;
}

NodeRole lone_node(const LaunchConfig& config) {
  return {.master_address = "127.0.0.1",
          .master_port = int(config.master_port.value_or(0)),
          .timeout = config.timeout_minutes * 60};
}

std::string node_name() {
  const auto number = text_variable(current_environment(), "GROUP_RANK");
  return number ? fmt::format("{} (node {})", host_name(), *number) : host_name();
}

std::vector<std::string> current_command() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  if (words.empty()) refuse("cannot read /proc/self/cmdline to start the ranks; mount /proc");
  return words;
}

}  // namespace megalith
