#include "infer/reward_program.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>
#include <wordexp.h>

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "base/os/interrupt.h"
#include "base/os/process.h"
#include "base/progress.h"
#include "base/strings.h"
#include "io/json.h"

namespace megalith {
namespace {

constexpr size_t kLongestReply = 1 << 20;
constexpr int kPollMilliseconds = 50;
constexpr double kMoment = 0.2;  // In seconds.

struct Pipe {
  Pipe() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
      fail("cannot make a pipe for a reward: {}", std::strerror(errno));
    out = Descriptor(ends[0]);
    in = Descriptor(ends[1]);
  }
  Descriptor out, in;
};

// Python holds back what it prints to a pipe, which would look like a hang.
Environment reward_environment() {
  Environment environment = current_environment();
  environment["PYTHONUNBUFFERED"] = "1";
  return environment;
}

std::string request_line(int64_t id, const Completion& completion) {
  std::string line = dump_json({{"id", id},
                                {"prompt", completion.prompt},
                                {"completion", completion.text},
                                {"completion_ids", completion.ids},
                                {"finish_reason", completion.is_truncated ? "length" : "end"}});
  return with_member(std::move(line), "row", completion.row) + "\n";
}

// Each reply names its request. Otherwise one stray line would give every later completion the
// reward of another.
class RewardProgram final : public Reward {
 public:
  RewardProgram(const RewardSpec& spec, double timeout)
      : flag_(spec.flag()),
        timeout_(timeout),
        process_(find_reward_program(spec), reward_environment(),
                 {.output = replies_.in.get(), .input = requests_.out.get()}, /*own_group=*/true) {
    requests_.out = Descriptor();
    replies_.in = Descriptor();
    fcntl(requests_.in.get(), F_SETFL, O_NONBLOCK);
  }

  // The end of its input asks it to finish.
  ~RewardProgram() override {
    requests_.in = Descriptor();
    wait_for_exit();
  }

  void submit(std::span<const Completion> completions) override {
    first_id_ += std::ssize(scores_);
    scores_.resize(completions.size());
    lines_.clear();
    for (int64_t id = first_id_; const Completion& completion : completions) {
      owed_.insert(id);
      lines_ += request_line(id++, completion);
    }
    unsent_ = lines_;
    silence_ = {};
  }

  std::optional<std::vector<float>> scores() override {
    for (const Stopwatch clock; !owed_.empty();) {
      if (clock.seconds() > kMoment) return std::nullopt;
      transfer();
      while (const std::optional<std::string> line = take_line()) {
        if (!trimmed(*line).empty()) take_reply(*line);
      }
      if (silence_.seconds() > timeout_) {
        fail(
            "{} has given no reply for {} s; let it write and flush one line for each line that it "
            "reads, or raise --reward-timeout",
            flag_, timeout_);
      }
    }
    return scores_;
  }

 private:
  std::optional<std::string> take_line() {
    const size_t end = received_.find('\n');
    if (end == received_.npos && received_.size() > kLongestReply) fail_on_reply(received_, false);
    if (end == received_.npos) return std::nullopt;
    std::string line = received_.substr(0, end);
    received_.erase(0, end + 1);
    return line;
  }

  void take_reply(const std::string& line) {
    const std::optional<RewardReply> reply = parse_reward_reply(line);
    if (!reply || owed_.erase(reply->id) == 0) fail_on_reply(line, reply.has_value());
    scores_[reply->id - first_id_] = reply->reward;
    silence_ = {};
  }

  // Writing and reading take turns, so that neither side waits on a full pipe.
  void transfer() {
    pollfd ends[] = {{replies_.out.get(), POLLIN},
                     {unsent_.empty() ? -1 : requests_.in.get(), POLLOUT}};
    poll(ends, 2, kPollMilliseconds);
    if (ends[1].revents != 0) {
      const ssize_t sent = write(ends[1].fd, unsent_.data(), unsent_.size());
      unsent_.remove_prefix(sent < 0 && errno == EPIPE ? unsent_.size()
                                                       : std::max<ssize_t>(sent, 0));
    }
    if (ends[0].revents != 0) {
      char piece[4096];
      const ssize_t count = read(ends[0].fd, piece, sizeof piece);
      if (count == 0) fail_on_exit();
      received_.append(piece, std::max<ssize_t>(count, 0));
    } else if (process_.ended()) {
      fail_on_exit();  // A child of its own holds the pipe open.
    }
    process_.update();
  }

  void wait_for_exit() {
    constexpr double kPatience = 2;
    for (const Stopwatch clock; !process_.ended() && clock.seconds() < kPatience; process_.update())
      poll(nullptr, 0, 1);
  }

  void fail_on_exit() {
    wait_for_exit();
    if (interrupt_signal()) return;  // A scheduler signals all of a job's processes.
    fail(
        R"({} {} before it had scored every completion; see any messages of its own above, and let it answer each line of its input with {{"id": ID, "reward": NUMBER}})",
        flag_,
        process_.ended() ? fmt::format("ended with status {}", process_.status())
                         : "closed its output");
  }

  [[noreturn]] void fail_on_reply(const std::string& line, bool is_well_formed) const {
    fail(
        R"({} wrote {:.200}, {}; let it write {{"id": ID, "reward": a finite number or null}} once for each request, and all else to its standard error)",
        flag_, shell_quoted(line.substr(0, 200)),
        is_well_formed ? "whose id awaits no reply" : "which is no reply");
  }

  std::string flag_;
  double timeout_;
  Pipe requests_, replies_;
  Process process_;
  std::string lines_, received_;
  std::string_view unsent_;  // The end of `lines_`.
  int64_t first_id_ = 0;     // Of the completions that were last submitted.
  std::vector<float> scores_;
  std::set<int64_t> owed_;
  Stopwatch silence_;
};

}  // namespace

Program find_reward_program(const RewardSpec& spec) {
  wordexp_t expanded{};
  Values words;
  if (wordexp(spec.text.c_str(), &expanded, WRDE_NOCMD | WRDE_UNDEF) == 0) {
    words.assign(expanded.we_wordv, expanded.we_wordv + expanded.we_wordc);
    wordfree(&expanded);
  }
  constexpr std::string_view kChoices = "exact-match, final-number, pattern:REGEX or a command";
  if (words.empty())
    refuse("{} is not {}; put a pipeline or a redirection in a script", spec.flag(), kChoices);
  try {
    return find_program(words);
  } catch (const Error& error) {
    refuse("{}: {}. A reward is {}", spec.flag(), error.what(), kChoices);
  }
}

std::unique_ptr<Reward> start_reward_program(const RewardSpec& spec, double timeout) {
  return std::make_unique<RewardProgram>(spec, timeout);
}

std::optional<RewardReply> parse_reward_reply(std::string_view line) {
  const Json reply = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!reply.contains("id") || !reply["id"].is_number_integer() || !reply.contains("reward"))
    return std::nullopt;
  const Json& reward = reply["reward"];
  if (reward.is_null()) return RewardReply{reply["id"], NAN};
  if (reward.is_boolean()) return RewardReply{reply["id"], reward.get<bool>() ? 1.0F : 0.0F};
  if (!reward.is_number() || std::abs(reward.get<double>()) > 1e30) return std::nullopt;
  return RewardReply{reply["id"], reward};
}

}  // namespace megalith
