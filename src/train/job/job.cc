#include "train/job/job.h"

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "checkpoint/peft/adapter.h"
#include "checkpoint/peft/adapter_base.h"
#include "data/data_kind.h"
#include "io/whole_file.h"
#include "train/job/disk_forecast.h"
#include "train/job/fingerprint.h"
#include "train/job/tuning.h"
#include "train/objective/dpo.h"
#include "train/resume/dmc_setup.h"
#include "train/resume/foreign_run.h"
#include "train/resume/reschedule.h"
#include "train/resume/same_run.h"
#include "train/resume/stored_paths.h"

namespace megalith {
namespace {

bool same_folder(const fs::path& a, const fs::path& b) {
  return fs::weakly_canonical(fs::absolute(a) / "x") == fs::weakly_canonical(fs::absolute(b) / "x");
}

// The folder of a run that has not saved yet may hold logs and data, but nothing like weights.
bool holds_no_model(const fs::path& folder) {
  std::error_code missing;
  for (const fs::path& entry : fs::directory_iterator(folder, missing)) {
    const std::string name = entry.filename();
    for (const char* start : {"iter_", "latest", "release", "global_step", "checkpoint-",
                              "pytorch_model", "config.json"}) {
      if (name.starts_with(start)) return false;
    }
    for (const char* end : {".safetensors", ".pt", ".pth", ".gguf"}) {
      if (name.ends_with(end)) return false;
    }
  }
  return true;
}

Settings objective_flag_of(const Checkpoint& checkpoint) {
  Settings stored = checkpoint.manifest() ? checkpoint.manifest()->settings : Settings();
  std::erase_if(stored, [](const auto& entry) { return entry.first != "--objective"; });
  return stored;
}

}  // namespace

Job::Job(const Settings& typed, World& world, Purpose purpose, const Backend* device)
    : world(world),
      purpose(purpose),
      key(job_key(typed)),
      given(resolve(typed, world.size())),
      has_config_files(!given.origins.empty()),
      config(parse_run_config(given.settings)),
      device_(device) {
  for (const std::string& note : given.notes) info("{}", note);
  for (const std::string& warning : given.warnings) warn_of("doubtful-setting", "{}", warning);
  try {
    prepare();
  } catch (const SharedError&) {
    throw;
  } catch (const Error& error) {
    throw given.explained(error);
  }
}

void Job::prepare() {
  // A run that is still saving there would change the folder while we read it.
  if (needs_weights() && !config.save.empty() && fs::is_directory(config.save)) {
    destination.emplace(config.save, world, /*read_only=*/plans());
  }
  fs::path verified;
  const bool goes_on = config.launch.resume_if_saved ||
                       (!config.finetune && !config.load.empty() && !config.save.empty() &&
                        same_folder(config.load, config.save));
  if (!plans() && Consensus(world).vote(destination && goes_on) == world.size())
    verified = destination->skip_damaged(
        !config.skip_loading_optimizer || config.launch.resume_if_saved, given.settings);
  open_source();
  if (std::error_code absent; source && fs::equivalent(verified, source->folder(), absent))
    source->set_verified();
  if (resumes()) {
    earlier_settings = restore_paths(source->manifest()->settings, source->folder());
    given.yield_to(earlier_settings);
  }
  settings = resumes() ? resumed_settings(given.settings, earlier_settings) : given.settings;
  if (resumes()) drop_old_schedule(*this);
  if (continues_its_own_) settings.erase("--no-load-optim");  // That flag applied to --load.
  config = parse_run_config(settings);
  if (!given.settings.contains("--micro-batch-size") && settings.erase("--micro-batch-size") > 0) {
    config.earlier_micro_batch = std::exchange(config.micro_batch, std::nullopt);
  }
  // The nodes that are left may need a smaller one to share the global batch.
  if (config.launch.fewest_nodes && config.micro_batch)
    config.earlier_micro_batch = std::exchange(config.micro_batch, std::nullopt);
  list_unused_flags(given.stated(), config, source.has_value());
  if (resumes() && opens_data()) require_stored_data(*this);

  set_up_dmc(*this);
  TuningSetup tuning(*this, config.lora.rank || (source && source->config().spec.lora));
  choose_precision();
  tuning.choose_loss_scale();
  open_model_config();
  if (opens_data() || !(source || fresh_ || config.model.vocab || purpose == Purpose::kPrint)) {
    open_its_tokenizer(tuning.has_only_ids());
  } else if (tuning.can_read()) {
    try {
      open_its_tokenizer(tuning.has_only_ids());
    } catch (const Error& error) {
      info("the plan goes without a tokenizer: {}", error.what());
    }
  }
  choose_model(tuning);
  tuning.finish_defaults();
  if (resumes()) {
    const Manifest& manifest = source->manifest().value();
    RunConfig stored = parse_run_config(earlier_settings);
    stored.epoch = config.epoch;
    if (manifest.epoch_samples) {
      stored.epoch.samples = *manifest.epoch_samples;
    } else if (stored.epochs && !tuning.has_examples() && opens_data()) {
      stored.epoch.samples = earlier_corpus().samples_per_epoch(Split::kTrain) *
                             recipe.sequence_length / stored.sequence_length.value_or(1);
    }
    count_earlier_batches(stored, manifest.state, earlier_recipe.emplace(stored_recipe(stored)));
    count_earlier_batches(config, manifest.state, recipe);
  }
  if (opens_data()) lr_restart = reschedule(*this);
  for (const std::string& idle : unused_model_flags(given.stated(), model.spec))
    config.without_effect.push_back(idle);
  if (!config.without_effect.empty()) info("no effect here: {}", join(config.without_effect, ", "));
  if (purpose == Purpose::kPlan && !tuning.has_examples()) measure_orders();
  if (!opens_data()) return;
  stored_settings = settings_to_store(settings, config);
  if (needs_weights() && !config.save.empty()) open_destination();
  tuning.has_examples() ? tuning.serve() : open_documents();
  if (tuning.has_examples() && !config.data.held_out_paths.empty())
    refuse("--held-out-data-path is for documents; give examples as --valid-data-path");
  validation_digest =
      fmt::format("{} {}x{}", corpus ? corpus->digest(Split::kValid) : tuning.validation_digest(),
                  validation_samples, recipe.sequence_length);
  require_same_data(*this);
  if (!validation && (config.keep_best || config.target_loss)) {
    refuse("{} needs validation data; add --valid-data-path, or hold some out with --split",
           config.keep_best ? "--keep-best" : "--target-validation-loss");
  }
  if (!resumes() && earlier_state() && !config.skip_loading_optimizer) require_adam(*source);
  if (!config.save.empty() && world.rank() == 0) require_disk_space_for_checkpoints(*this);
  if (purpose == Purpose::kCheck && recipe.dpo_beta) check_dpo_reference(*this);
  if (purpose == Purpose::kCheck) save_by_default();
  if (plans()) return;
  if (corpus) prepare_orders();
  require_one_job(*this);
  tuning.prune_cache();
  choose_micro_batch();
  destination ? destination->require_shared() : save_by_default();
  // The lock is all that keeps the two sides of a cut network from both going on.
  if (const auto fewest = config.launch.fewest_nodes;
      fewest && 2 * *fewest <= config.launch.nodes && destination &&
      !destination->is_lock_shared()) {
    throw SharedError(Error(
        Status::kRefused, cause::kPathNotShared,
        fmt::format("the nodes do not see each other's locks on {}, so two halves of the job could "
                    "both write there; make the MIN of --nnodes more than half of MAX, or mount "
                    "the file system with flock",
                    config.save)));
  }
  if (!destination || !source || world.rank() > 0) return;
  if (!model.spec.lora) return void(other_towers.emplace(source->other_towers()));
  base_digest = source->base_digest();
  mark_as_base(source->base_folder());
}

bool Job::assume(const std::string& flag, const Values& values, const std::string& origin) {
  FlagTable table;
  add_train_flags(table, config);
  const std::string& topic = std::ranges::find(table.flags(), flag, &Flag::name)->topic;
  for (const Flag& other : table.flags()) {
    if (other.topic == topic && settings.contains(other.name)) return false;
  }
  table.apply({{flag, values}});
  settings[flag] = values;
  given.origins[flag] = origin;
  return true;
}

MemoryPlanInput Job::plan_input() const {
  // The last save has no step to overlap.
  const int64_t done = earlier_state().value_or(RunState()).iteration;
  const auto is_midway = [&](int64_t step) { return step > done && step < recipe.iterations; };
  const bool saves_midway =
      is_midway(round_up(done + 1, config.save_interval)) ||
      std::ranges::any_of(config.save_iterations, is_midway) ||
      (config.keep_best && is_midway(round_up(done + 1, config.eval_interval)));
  return {
      .spec = model.spec,
      .recipe = recipe,
      .loads = source.has_value(),
      .saves = keeps_its_weights(config),
      .packed = packs_rows(config.data),
      .saves_in_background = keeps_its_weights(config) && saves_midway && !config.blocks_to_save,
      .saves_optimizer = !config.skip_saving_optimizer};
}

std::optional<RunState> Job::earlier_state() const {
  if (resumes()) return source->manifest()->state;
  if (!takes_over_a_run()) return std::nullopt;
  return state_to_continue(*source, recipe);
}

void Job::open_source() {
  const HubFiles needs = needs_weights() ? HubFiles::kModel : HubFiles::kShape;
  const bool empty =
      config.load.empty() ||
      ((fs::is_directory(config.load) || !fs::exists(config.load)) && holds_no_model(config.load));
  takes_only_weights_ = config.finetune;
  continues_its_own_ = config.launch.resume_if_saved && !config.save.empty() &&
                       !saved_iterations(config.save).empty();
  if (continues_its_own_) {
    takes_only_weights_ = false;
    source.emplace(config.save, needs, config.lora.base);
  } else if (empty && !config.pretrained.empty()) {
    takes_only_weights_ = true;
    source.emplace(config.pretrained, needs, config.lora.base);
  } else if (config.load.empty()) {
    if (config.finetune) refuse("--finetune needs weights to start from; add --load MODEL");
  } else if (empty && !config.finetune &&
             !given.settings.contains("--exit-on-missing-checkpoint") && !config.save.empty() &&
             same_folder(config.load, config.save)) {
    info("{} holds no checkpoint yet, so this is a first start from random weights", config.load);
  } else if (empty && !opens_data() && config.model.layers && config.model.hidden_size) {
    info("{} is not here, so the model is taken from the flags", config.load);
  } else {
    source.emplace(config.load, needs, config.lora.base);
  }
  // New adapters start a new run.
  if (config.lora.rank && source && !source->config().spec.lora) takes_only_weights_ = true;
  // So does an objective that the loaded run did not have.
  const std::optional<ObjectiveKind> objective = config.data.examples.objective;
  const Settings earlier = source ? objective_flag_of(*source) : Settings();
  const bool differs =
      objective.value_or(ObjectiveKind::kSft) !=
      parse_run_config(earlier).data.examples.objective.value_or(ObjectiveKind::kSft);
  if (differs && !objective && takes_only_weights_) {
    refuse(
        "{} was tuned with {}, and a new run keeps none of its flags; give that again, or "
        "--objective sft",
        source->folder().string(), spelt("--objective", earlier.at("--objective")));
  }
  takes_only_weights_ |= (source && objective && differs) || starts_a_dmc_stage(*this);
  if (config.lora.rank && !source && opens_data())
    refuse("--lora-rank adapts a trained model; add --load MODEL");
  if (!source) return;
  if (resumes() && source->config().spec.lora && source->config().is_quantized_on_load &&
      !read_adapter_config(source->folder()).load_in_4bit) {
    refuse(
        "--load-in-4bit would change the base of a run that goes on; leave it out, or add "
        "--finetune");
  }
}

void Job::open_its_tokenizer(bool needs_none) {
  const fs::path folder = !source                        ? fresh_folder_
                          : needs_tokenizer(config.data) ? source->tokenizer_nearby()
                                                         : source->tokenizer_folder();
  tokenizer = open_tokenizer(config.tokenizer, folder);
  if (!tokenizer && !source && !needs_none && needs_tokenizer(config.data)) {
    info("no tokenizer was named, so the text is read as bytes; --tokenizer-model names another");
    tokenizer = open_tokenizer({.type = "bytes"});
  }
  if (tokenizer) {
    info("tokenizer: {}", tokenizer->describe());
    side_files = tokenizer->files();
  }
  if (const fs::path name = "generation_config.json";
      source && fs::exists(source->side_file(name))) {
    side_files[name] = read_bytes(source->side_file(name));
  }
}

void Job::open_destination() {
  const std::optional<RunState> earlier = earlier_state();
  const int64_t iteration = earlier ? earlier->iteration : 0;
  if (iteration >= recipe.iterations && !is_checkpoint_in(source->folder(), config.save)) {
    refuse(
        "--load {} is at iteration {} of {}, so nothing would reach --save {}; add --finetune to "
        "start a new run from its weights, or raise {}",
        config.load, iteration, recipe.iterations, config.save,
        config.epochs ? "--epochs" : "--train-iters");
  }
  if (earlier && earlier->target_reached_with.value_or(INFINITY) <= config.target_loss &&
      !is_checkpoint_in(source->folder(), config.save)) {
    refuse(
        "--load {} has reached its target, so nothing would reach --save {}; add --finetune to "
        "start a new run from its weights, or lower --target-validation-loss",
        config.load, config.save);
  }
  if (!destination) destination.emplace(config.save, world, /*read_only=*/plans());
  destination->claim(earlier ? source->folder() : fs::path(), iteration);
}

void Job::save_by_default() {
  const RunState start = earlier_state().value_or(RunState());
  const bool is_finished = start.iteration >= recipe.iterations ||
                           start.target_reached_with.value_or(INFINITY) <= config.target_loss;
  if (config.save.empty() && keeps_its_weights(config) && !is_finished) default_save.emplace(*this);
}

}  // namespace megalith
