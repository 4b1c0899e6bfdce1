#include <poll.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/os/interrupt.h"
#include "base/strings.h"
#include "cli/command.h"
#include "comm/control/failure.h"
#include "config/print_config.h"
#include "io/json.h"
#include "launch/launchers.h"
#include "launch/ranks.h"
#include "train/job/dry_run.h"
#include "train/job/start_checks.h"
#include "train/resume/same_run.h"
#include "train/trainer.h"

namespace megalith {
namespace {

// The prompt of an example, unless it is too long to be pasted or no command line can hold it.
std::string prompt_to_try(const std::string& prompt) {
  constexpr size_t kLongest = 1000;
  const bool fits =
      !prompt.empty() && prompt.size() <= kLongest && prompt.find('\0') == prompt.npos;
  return fits ? shell_quoted(prompt) : "'Hello'";
}

// A path that no program takes for a flag.
std::string path_word(const fs::path& path) {
  return shell_quoted((path.string().starts_with('-') ? "." / path : path).string());
}

std::string_view stop_reason(const Job& job, const Outcome& outcome) {
  const RunConfig& config = job.config;
  if (outcome.reached_target) return "target";
  if (outcome.iteration >= job.recipe.iterations) return "last-step";
  if (outcome.signal) return "signal";
  if (config.phase_transitions.contains(outcome.iteration)) return "phase-transition";
  return config.exit_interval && outcome.iteration % *config.exit_interval == 0 ? "exit-interval"
                                                                                : "time-limit";
}

bool result_has_no_reader() {
  pollfd out{STDOUT_FILENO};
  return poll(&out, 1, 0) > 0 && (out.revents & POLLERR) != 0;
}

class TrainCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    silence_other_ranks();
    add_train_flags(table, config_);
  }

  void on_bad_flags(const Error& error) override { refuse_together(error); }

  int run(const Settings& given) override {
    try {
      config_ = parse_run_config(resolve(given, 0).settings);
      check_restarts(config_);
    } catch (const Error& error) {
      on_bad_flags(error);
      throw;
    }
    if (config_.print_config) return print_config(given);
    if (config_.dry_run) return dry_run(given);
    Settings settings = given;
    // torchrun also restarts a job that was refused, whose --save may hold another run.
    if (was_restarted(current_environment()) &&
        SaveFolder::was_begun_by(config_.save, job_key(given)))
      settings["--resume-if-saved"];
    const auto rank = [&](World& world, Backend& backend) {
      return run_rank(settings, world, backend);
    };
    return launch_ranks(config_.launch, config_.common, rank, config_.save,
                        [&](int ranks) { return can_share(config_, ranks); });
  }

 private:
  int print_config(const Settings& given) const {
    DryWorld world({0, ranks_asked_for(config_)});
    const Job job(given, world, Job::Purpose::kPrint);
    RunConfig config = job.config;
    config.hidden_dropout = job.recipe.dropout.hidden;
    config.attention_dropout = job.recipe.dropout.attention;
    const auto flags =
        resolved_flags(job.given, job.settings, config, job.model.spec, job.source.has_value());
    print_result(config_.prints_yaml   ? config_yaml(flags, job.given)
                 : config_.common.json ? dump_json(config_json(flags)) + "\n"
                                       : config_text(flags));
    return 0;
  }

  // One process simulates all the ranks. It loads no weights and does not touch --save.
  int dry_run(const Settings& given) const {
    if (log_is_quiet()) return 0;
    DryWorld world({0, ranks_asked_for(config_)});
    print_result(before_start([&] {
      return dry_run_report(Job(given, world, Job::Purpose::kDryRun), config_.common.json);
    }));
    return 0;
  }

  int run_rank(const Settings& given, World& world, Backend& backend) const {
    const Job job = before_start([&] { return Job(given, world, Job::Purpose::kTrain, &backend); });
    const Outcome outcome = train(job, backend);
    const bool finished = outcome.iteration >= job.recipe.iterations || outcome.reached_target;
    if (finished && job.config.target_loss && outcome.validation && !outcome.reached_target)
      warn_of("target-missed", "the run ended without reaching --target-validation-loss {}",
              *job.config.target_loss);

    Json result = {{"iteration", outcome.iteration}, {"train_iters", job.recipe.iterations},
                   {"finished", finished},           {"stop_reason", stop_reason(job, outcome)},
                   {"warnings", Json::array()},      {"peak_bytes", outcome.peak_bytes}};
    for (const std::string& record : warning_records())
      result["warnings"].push_back(parse_json(record, "a warning"));
    std::string line = fmt::format("iteration {}", outcome.iteration);
    const auto add_loss = [&](const std::string& key, std::string_view label, double loss) {
      result[key] = loss;
      line += fmt::format(", {} {:.4f}", label, loss);
    };
    if (outcome.loss) add_loss("loss", "loss", *outcome.loss);
    if (outcome.validation)
      add_loss("validation_loss", "validation loss", outcome.validation->loss);
    if (outcome.validation && job.recipe.rollouts)
      add_loss("validation_reward", "validation reward", 0 - outcome.validation->loss);
    if (outcome.test) add_loss("test_loss", "test loss", outcome.test->loss);
    if (!outcome.checkpoint.empty()) {
      result["checkpoint"] = outcome.checkpoint.string();
      line += ", checkpoint " + outcome.checkpoint.string();
    }
    if (job.config.target_loss) result["reached_target"] = outcome.reached_target;
    if (outcome.best_loss) {
      add_loss("best_validation_loss", "best validation loss", *outcome.best_loss);
      result["best_checkpoint"] = outcome.best.string();
      line += " in " + outcome.best.string();
    }
    try {
      print_result((config_.common.json ? dump_json(result) : on_one_line(line)) + "\n");
    } catch (const Error&) {
      // Ctrl-C also ends the `tee` that was reading, and `head` ends by itself.
      if (!outcome.signal && !(result_has_no_reader() && !outcome.checkpoint.empty())) throw;
    }

    if (outcome.signal) say_who_was_stopped(world, outcome.signal);
    const bool is_kept = !outcome.checkpoint.empty() && (job.destination || !outcome.loss);
    if (finished && job.source && is_kept) {
      say_how_to_use(job, outcome);
    } else if (!finished && job.destination && latest_checkpoint(job.config.save)) {
      const bool spread =
          config_.launch.nodes > 1 || (world.size() > 1 && !config_.launch.ranks_per_node);
      if (stop_reason(job, outcome) == "phase-transition")
        info("a phase ends here; the blend stays the same unless the next start gives another");
      info("to go on{}: {}", spread ? ", starting the ranks as before" : "",
           command_to_resume(job));
    }
    return outcome.signal ? 128 + outcome.signal : 0;
  }

  static void say_who_was_stopped(World& world, int signal) {
    std::vector<int> ranks;
    for (int rank = 0; const std::string& had : world.gather(interrupt_signal() ? "it" : "")) {
      if (!had.empty()) ranks.push_back(rank);
      ++rank;
    }
    info("stopped by {} to {}", name_signal(signal), name_ranks(ranks));
  }

  void say_how_to_use(const Job& job, const Outcome& outcome) const {
    const fs::path& checkpoint = outcome.best.empty() ? outcome.checkpoint : outcome.best;
    std::string model = path_word(checkpoint);
    if (job.tokenizer) {
      std::string chat = job.chats ? " --chat" : "";
      if (const std::string& given = job.config.data.examples.template_variables;
          job.chats && !given.empty()) {
        chat += " --chat-template-kwargs " + shell_quoted(given);
      }
      info("to try it: megalith generate --load {}{} --prompt {}", model, chat,
           prompt_to_try(job.sample_prompt));
    }
    if (job.tokenizer) info("to serve it: megalith serve --load {}", model);
  }

  // A checkpoint never chooses which files a run writes or how it is laid out, so those flags are
  // repeated.
  static std::string command_to_resume(const Job& job) {
    const Settings& given = job.given.settings;
    std::string line =
        fmt::format("megalith train --load {0} --save {0}", path_word(job.config.save));
    if (job.config.skip_saving_optimizer) line += " --no-load-optim --no-save-optim";
    RunConfig unused;
    FlagTable table;
    add_train_flags(table, unused);
    for (const Flag& flag : table.flags()) {
      const bool repeats = flag.group == "Parallelism" || flag.name == "--fp8-param-gather" ||
                           (flag.group == "Launch" && !flag.help.empty()) ||
                           flag.name == "--metrics-file" || flag.name == "--tensorboard-dir" ||
                           flag.name == "--log-completions";
      if (repeats && given.contains(flag.name)) line += " " + spelt(flag.name, given.at(flag.name));
    }
    const std::vector<RewardSpec> rewards = job.config.grpo.reward_specs();
    if (std::ranges::count(rewards, RewardSpec::kProgram, &RewardSpec::kind) > 0) {
      for (const RewardSpec& reward : rewards) line += " " + reward.flag();
    }
    return line;
  }

  RunConfig config_;
};

}  // namespace

std::unique_ptr<Command> make_train_command() { return std::make_unique<TrainCommand>(); }

}  // namespace megalith
