#include "launch/supervisor.h"

#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <deque>
#include <random>

namespace megalith {
namespace {

// How long the other ranks get to end by themselves once one has ended badly.
constexpr double kGrace = 3;

Descriptor intercept_signals() {
  sigset_t set;
  sigemptyset(&set);
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, the kernel drops exit statuses.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGCHLD}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&set, signal);  // For nohup.
  }
  sigprocmask(SIG_BLOCK, &set, nullptr);
  return Descriptor(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
}

Environment environment_of(const NodeRole& role, int local_rank, const Descriptor& reports) {
  Environment env = current_environment();
  const auto set = [&](const char* name, int value) { env[name] = std::to_string(value); };
  set("RANK", role.node.index * role.ranks + local_rank);
  set("WORLD_SIZE", role.node.count * role.ranks);
  set("LOCAL_RANK", local_rank);
  set("LOCAL_WORLD_SIZE", role.ranks);
  set("GROUP_RANK", role.node.index);
  set("MASTER_PORT", role.master_port);
  set(kReportVariable, reports.get());
  env["MASTER_ADDR"] = role.master_address;
  env[kJobVariable] = role.job;
  return env;
}

class Supervisor {
 public:
  Supervisor(const Program& program, const NodeRole& role) : role_(role) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0 ||
        signals_.get() < 0) {
      refuse("cannot start the ranks: {}; raise `ulimit -n`", std::strerror(errno));
    }
    reports_.emplace(Descriptor(ends[0]));
    their_end_ = Descriptor(ends[1]);
    for (int local = 0; local < role.ranks; ++local) {
      ranks_.emplace_back(program, environment_of(role, local, their_end_), their_end_);
    }
  }

  Ending run() {
    while (!std::ranges::all_of(ranks_, &Process::ended) && clock_.now() < deadline_) {
      std::array interests{pollfd{signals_.get(), POLLIN}, reports_->interest()};
      await_any(interests, 0.1);
      forward_signals();
      check_ranks();
      read_reports();
    }
    for (const Process& rank : ranks_) rank.signal(SIGKILL);
    return ending();
  }

 private:
  void forward_signals() {
    for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) == sizeof info;) {
      if (info.ssi_signo == SIGCHLD) continue;
      if (!interrupt_) interrupt_ = int(info.ssi_signo);
      for (const Process& rank : ranks_) rank.signal(int(info.ssi_signo));
    }
  }

  void check_ranks() {
    for (Process& rank : ranks_) {
      rank.update();
      if (!first_bad_ && rank.ended() && rank.exit_status() != 0) {
        first_bad_ = &rank;
        end_within(kGrace);
      }
    }
    // Stopped ranks are named by their peers, but only a rank that runs can pass that on to us.
    const auto stopped = std::ranges::find_if(ranks_, &Process::stop_signal);
    if (stopped == ranks_.end()) {
      running_at_ = clock_.now();
    } else if (!first_bad_ && clock_.now() - running_at_ > role_.timeout + kGrace) {
      first_bad_ = &*stopped;
      end_within(0);
    }
  }

  void read_reports() {
    while (const auto message = reports_->receive()) {
      if (!reported_) reported_ = Failure::from(*message);
      end_within(kGrace);
    }
    const auto done = [](const Process& rank) { return rank.ended() || rank.stop_signal(); };
    if (reported_ && std::ranges::all_of(ranks_, done)) end_within(0);
  }

  void end_within(double seconds) { deadline_ = std::min(deadline_, clock_.now() + seconds); }

  Ending ending() const {
    const Process* culprit = reported_ ? child(reported_->lost) : first_bad_;
    // Ranks that obey a signal have not failed, whether they saved first or not.
    if (culprit && interrupt_ && culprit->fatal_signal() == interrupt_) return {128 + interrupt_};
    if (culprit && culprit->exit_status() > 128) return {*culprit->exit_status()};
    if (!culprit && !reported_) return {};

    Failure failure = reported_.value_or(Failure());
    if (!reported_) failure.who = name(*culprit);
    if (culprit && culprit->fatal_signal()) {
      failure.what = killed_by(culprit->fatal_signal());
    } else if (culprit && culprit->stop_signal()) {
      failure.what = fmt::format("stopped by {}, and not continued within {}",
                                 name_signal(culprit->stop_signal()), name_seconds(role_.timeout));
    } else if (!reported_) {
      failure.what = fmt::format("exited with status {}", *culprit->exit_status());
      return {*culprit->exit_status(), failure};
    }
    return {int(failure.status), failure};
  }

  const Process* child(int rank) const {
    const int local = rank - role_.node.index * role_.ranks;
    return local >= 0 && local < role_.ranks ? &ranks_[local] : nullptr;
  }

  std::string name(const Process& process) const {
    const auto local = std::ranges::find(ranks_, process.id(), &Process::id) - ranks_.begin();
    return name_rank(role_.node.index * role_.ranks + int(local), {host_name(), process.id()});
  }

  const NodeRole& role_;
  Descriptor signals_ = intercept_signals();
  Descriptor their_end_;
  std::optional<Channel> reports_;
  std::deque<Process> ranks_;
  AwakeClock clock_;
  double deadline_ = std::numeric_limits<double>::infinity(), running_at_ = 0;
  int interrupt_ = 0;
  const Process* first_bad_ = nullptr;
  std::optional<Failure> reported_;
};

}  // namespace

Ending supervise(const Program& program, const NodeRole& given) {
  NodeRole role = given;
  std::optional<Descriptor> reservation;  // Keeps the port until rank 0 listens on it.
  if (role.node.index == 0 && !role.port_may_be_held) {
    reservation = bind_port(role.master_port, Reach::kLoopback);
    if (!reservation) refuse_port(role.master_port);
    role.master_port = near_end(*reservation).port;
  }
  if (role.node.count == 1) role.job = fmt::format("{:x}", std::random_device()());
  return Supervisor(program, role).run();
}

}  // namespace megalith
