#include "launch/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/progress.h"
#include "base/strings.h"

namespace megalith {
namespace {

std::vector<char*> pointers(const std::vector<std::string>& words) {
  std::vector<char*> list(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) list[i] = const_cast<char*>(words[i].c_str());
  return list;
}

}  // namespace

Program find_program(const std::vector<std::string>& words) {
  const std::string& name = words.at(0);
  const std::string folders =
      text_variable(current_environment(), "PATH").value_or("/usr/bin:/bin");
  std::error_code absent;
  for (const fs::path folder : split(contains(name, "/") ? "" : folders, ':')) {
    if (fs::is_regular_file(folder / name, absent) && access((folder / name).c_str(), X_OK) == 0)
      return {"." / folder / name, words};
  }
  if (name.ends_with(".py") && fs::exists(name, absent))
    refuse("{} cannot be run as it is; put `python` before it", name);
  if (fs::exists(name, absent))
    refuse("{0} cannot be run as it is; make it executable, and name it by a path such as ./{0}",
           name);
  refuse("there is no program '{}'{}; check the name", name, contains(name, "/") ? "" : " on PATH");
}

Process::Process(const Program& program, const Environment& environment, Streams streams) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment)
    variables.push_back(fmt::format("{}={}", name, value));
  const std::vector<char*> argv = pointers(program.words), envp = pointers(variables);
  const pid_t parent = getpid();
  id_ = fork();
  if (id_ < 0) {
    refuse("cannot start a rank: {}; lower --nproc-per-node or raise `ulimit -u`",
           std::strerror(errno));
  }
  if (id_ > 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  if (streams.output >= 0) dup2(streams.output, STDOUT_FILENO);
  if (streams.error >= 0) dup2(streams.error, STDERR_FILENO);
  if (streams.inherited >= 0) fcntl(streams.inherited, F_SETFD, 0);
  std::signal(SIGPIPE, SIG_DFL);
  std::signal(SIGXFSZ, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvpe(program.path.c_str(), argv.data(), envp.data());
  dprintf(STDERR_FILENO, "error: cannot start the program or its interpreter: %s\n",
          strerrordesc_np(errno));
  _exit(127);  // As a shell does.
}

// One that is stuck in a driver cannot be reaped, and is no reason for us to hang too.
Process::~Process() {
  constexpr double kPatience = 5;
  signal(SIGKILL);
  for (const Stopwatch clock; !ended() && clock.seconds() < kPatience; update()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Process::update() {
  for (int status = 0; !ended() && waitpid(id_, &status, WNOHANG | WUNTRACED | WCONTINUED) > 0;) {
    stop_signal_ = WIFSTOPPED(status) ? WSTOPSIG(status) : 0;
    if (WIFEXITED(status)) exit_status_ = WEXITSTATUS(status);
    if (WIFSIGNALED(status)) fatal_signal_ = WTERMSIG(status);
  }
}

void Process::signal(int signal) const {
  if (!ended()) kill(id_, signal);
}

}  // namespace megalith
