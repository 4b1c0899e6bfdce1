#include "train/resume/same_run.h"

#include "base/log.h"
#include "base/os/environment.h"
#include "base/strings.h"
#include "data/data_path.h"

namespace megalith {
namespace {

[[noreturn]] void refuse_resume(const Job& job, const std::string& why) {
  refuse(
      "{} would go on after step {}, and {}; add --finetune and another --save to start a new run "
      "from its weights, or --allow-data-change to go on all the same",
      job.source->folder().string(), job.earlier_state()->iteration, why);
}

bool has_same_ids(const Tokenizer& a, const Tokenizer& b) {
  if (a.vocab_size() != b.vocab_size()) return false;
  // Each token is decoded after an ordinary one, so that none loses its leading space.
  std::vector<int32_t> ids;
  a.encode_plain("a", ids);
  ids.push_back(0);
  for (int32_t& id = ids.back(); id < a.vocab_size(); ++id) {
    if (a.decode(ids) != b.decode(ids)) return false;
  }
  return true;
}

// Another trainer stores no hash, but Megatron and GPT-NeoX store the data's names.
void require_same_foreign_data(const Job& job) {
  std::string stored;
  for (const char* name : {"data_path", "train_data_path", "train_data_paths"}) {
    const auto found = job.source->arguments().find(name);
    if (found != job.source->arguments().end() && found->second != "None") stored += found->second;
  }
  const auto is_named = [&](const std::string& path) {
    const fs::path file(path);
    const std::string name =
        path.ends_with(".bin") || path.ends_with(".idx") ? file.stem() : file.filename();
    std::string words = stored;
    std::ranges::replace_if(
        words,
        [](char c) {
          return contains("/'\",[]()", {&c, 1});
        },
        ' ');
    return std::ranges::count(words_of(words), name) > 0;
  };
  const Values paths = all_data_paths(job.config.data);
  if (!stored.empty() && !paths.empty() && std::ranges::none_of(paths, is_named))
    refuse_resume(job, fmt::format("that run's data was {:.200}", on_one_line(stored)));
  // A user who means to continue a run passes its config files or saves beside it, and gives the
  // run's length in steps.
  const bool continues =
      job.has_config_files || is_checkpoint_in(job.source->folder(), job.config.save);
  if (stored.empty() && !paths.empty() && (job.config.epochs || !continues))
    refuse_resume(job, "so skip the start of the data, which may not be that run's");
}

// The weights of the training blend, which decide where each data set is at a given step.
std::vector<double> blend_weights(const Settings& settings) {
  for (const char* flag : {"--data-path", "--train-data-path"}) {
    if (!settings.contains(flag)) continue;
    const PathList list = parse_paths(flag, settings.at(flag));
    if (list.weights.size() > 1) return normalised(list.weights);
  }
  return {};
}

}  // namespace

// Paths are left out: they may differ from node to node, and the data has a hash of its own.
std::string job_key(const Settings& typed) {
  RunConfig unused;
  FlagTable table;
  add_train_flags(table, unused);
  std::string text = text_variable(current_environment(), "TORCHELASTIC_RUN_ID").value_or("");
  for (const Flag& flag : table.flags()) {
    const bool defines_run = flag.stored == true || flag.group == "Config files" ||
                             flag.group == "LoRA" || flag.name == "--load" ||
                             flag.name == "--finetune" || flag.name == "--pretrained-checkpoint";
    if (!defines_run || !typed.contains(flag.name)) continue;
    text += "\n" + spelt(flag.name, flag.name.ends_with("-path") ? Values() : typed.at(flag.name));
  }
  return FileDigest::of(text).xxh3;
}

void require_same_tokenizer(const Job& job) {
  const TokenizerConfig& flags = job.config.tokenizer;
  const bool is_named = !(flags.type + flags.model + flags.vocab_file).empty();
  if (!job.resumes() || !is_named || job.config.allow_data_change ||
      !holds_tokenizer(job.source->tokenizer_folder())) {
    return;
  }
  if (!has_same_ids(*job.tokenizer, *open_tokenizer({}, job.source->tokenizer_folder())))
    refuse_resume(job, fmt::format("its tokenizer is not {}", job.tokenizer->describe()));
}

void accept_or_refuse(const Job& job, const std::string& change) {
  if (!job.config.allow_data_change) refuse_resume(job, change);
  warn_of("resume-differs", "{}, which --allow-data-change accepts", change);
}

// Release 0.1.0 stored no hash. Another --split takes another part of the same files.
void require_same_files(const Job& job, const std::string& digest, const std::string& size) {
  const Manifest& stored = job.source->manifest().value();
  if ((!stored.data_digest.empty() && stored.data_digest != digest) ||
      (!stored.data.empty() && stored.data != size))
    accept_or_refuse(job, "the training data is not that run's, which was " + stored.data);
}

void require_same_weights(const Job& job) {
  const auto is_close = [](double a, double b) { return std::abs(a - b) < 1e-12; };
  if (!std::ranges::equal(blend_weights(job.earlier_settings), blend_weights(job.settings),
                          is_close))
    accept_or_refuse(job, "other weights in the blend would repeat some samples and skip others");
}

void require_same_data(const Job& job) {
  if (!job.earlier_state()) return;
  if (!job.resumes()) {
    if (!job.config.allow_data_change && job.earlier_state()->iteration > 0)
      require_same_foreign_data(job);
    return;
  }
  const Manifest& stored = *job.source->manifest();
  // A blend of documents has been checked source by source.
  if (!job.train_blend || job.earlier_settings.contains("--mock-data")) {
    require_same_files(job, job.data_digest, job.train_size);
    require_same_weights(job);
  }
  std::string change;
  const auto holdout = job.earlier_settings.find("--holdout");
  if (holdout != job.earlier_settings.end() && job.settings.contains("--holdout") &&
      holdout->second != job.settings.at("--holdout"))
    change = "another --holdout would train on rows that it held out";
  const std::string& best_data = stored.state.best_validation_digest;
  if (change.empty() && job.config.keep_best && !best_data.empty() &&
      split(best_data, ' ')[0] != split(job.validation_digest, ' ')[0])
    change = "its best loss was measured on other validation data";
  if (!change.empty()) accept_or_refuse(job, change);
}

void require_stored_data(const Job& job) {
  for (const char* flag :
       {"--data-path", "--held-out-data-path", kSplitFlags[0], kSplitFlags[1], kSplitFlags[2]}) {
    if (!job.settings.contains(flag) || job.given.settings.contains(flag)) continue;
    for (const std::string& path : parse_paths(flag, job.settings.at(flag)).paths) {
      if (is_data_path(path, job.config.data)) continue;
      refuse(
          "{} was trained on {}, which does not exist; give {} again, with its place now. It was "
          "{:.300}",
          job.source->folder().string(), path, flag, on_one_line(join(job.settings.at(flag), " ")));
    }
  }
}

void require_same_recipe(const Job& job) {
  struct Setting {
    std::string argument;
    double ours;
    Values other_flags;  // Flags that decide the same setting.
  };
  const Recipe& recipe = job.recipe;
  const RouterLosses router = recipe.router_losses.value_or(RouterLosses());
  const Setting settings[] = {
      {"seed", double(recipe.seed)},
      {"seq_length", double(recipe.sequence_length)},
      {"global_batch_size", double(recipe.batch.full)},
      {"train_iters", double(recipe.iterations), {"--train-samples", "--train-tokens", "--epochs"}},
      {"adam_beta1", recipe.adam.beta1},
      {"adam_beta2", recipe.adam.beta2},
      {"weight_decay", recipe.weight_decay.end, {"--end-weight-decay"}},
      {"lr", recipe.lr.peak},
      {"min_lr", recipe.lr.min_lr},
      {"moe_aux_loss_coeff", router.balance, {"--moe-router-load-balancing-type"}},
      {"moe_z_loss_coeff", router.z},
      {"moe_router_bias_update_rate", router.bias_rate}};
  const auto& stored = job.source->arguments();
  const auto is_given = [&](const std::string& flag) { return job.given.settings.contains(flag); };
  const bool goes_on = job.opens_data() && job.earlier_state()->iteration > 0;
  const auto text_of = [&](const char* argument) {
    return stored.contains(argument) ? stored.at(argument) : "";
  };
  const std::string balancing = text_of("moe_router_load_balancing_type");
  const bool moved_bias = text_of("moe_router_enable_expert_bias") == "True";
  Values changes, missing;
  for (const auto& [argument, ours, other_flags] : settings) {
    const auto theirs = stored.contains(argument) ? parse_real(stored.at(argument)) : std::nullopt;
    if (!theirs || *theirs == ours) continue;
    // The router's weights are floats.
    if (argument.starts_with("moe_") && (!recipe.router_losses || float(*theirs) == ours)) continue;
    if (argument == "moe_aux_loss_coeff" && balancing == "none" && ours == 0) continue;
    if (argument == "moe_router_bias_update_rate" && !(moved_bias && job.config.router.moves_bias))
      continue;
    std::string flag = "--" + argument;
    std::ranges::replace(flag, '_', '-');
    if (is_given(flag) || std::ranges::any_of(other_flags, is_given) || !goes_on) {
      changes.push_back(fmt::format("{} {} in place of {}", argument, ours, *theirs));
    } else {
      missing.push_back(fmt::format("{} {}", flag, *theirs));
    }
  }
  if (goes_on && moved_bias && !job.config.router.moves_bias)
    missing.emplace_back("--moe-router-enable-expert-bias");
  // At a micro-batch of 1, aux_loss is our default.
  const bool is_usual = balancing.empty() || balancing == "seq_aux_loss" ||
                        (balancing == "aux_loss" && recipe.micro_batch == 1);
  if (goes_on && router.balance > 0 && !is_usual && job.config.router.balancing.empty())
    missing.push_back("--moe-router-load-balancing-type " + balancing);
  if (!missing.empty()) {
    refuse(
        "{} would go on under our defaults, where its run had {}; give that run's flags again, or "
        "add --finetune to start a new run from its weights",
        job.source->folder().string(), join(missing, " "));
  }
  if (!changes.empty())
    warn_of("resume-differs", "this run differs from the one that it resumes: it has {}",
            join(changes, ", "));
}

}  // namespace megalith
