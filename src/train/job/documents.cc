// The data sets of a Job that trains on documents, and a resumed run's place in them.
#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "checkpoint/disk.h"
#include "data/data_path.h"
#include "train/job/job.h"
#include "train/resume/same_run.h"

namespace megalith {
namespace {

Values training_paths(const DataConfig& data) {
  return parse_paths("--data-path", data.paths.empty() ? data.train_paths : data.paths).paths;
}

// A pipe's name may be there again, with other data behind it.
bool can_open_again(const DataConfig& data) {
  const Values paths = all_data_paths(data);
  return !paths.empty() && std::ranges::all_of(paths, [&](const std::string& path) {
    std::error_code unreadable;
    return is_data_path(path, data) && !fs::is_other(path, unreadable);
  });
}

// As in Megatron, the order is built for the first phase alone.
int64_t samples_to_plan(const RunConfig& config, const Recipe& recipe) {
  const std::set<int64_t>& ends = config.phase_transitions;
  return ends.empty() ? recipe.samples
                      : std::min(recipe.samples, *ends.begin() * recipe.batch.full);
}

}  // namespace

std::unique_ptr<const Corpus> Job::open_corpus(const DataConfig& data, const ModelSpec& spec) {
  if (!cache_) {
    const bool is_named = !data.cache_folder.empty();
    const fs::path own = config.save.empty() ? "" : fs::path(config.save) / kCacheName;
    cache_.emplace(DataCache::Options{is_named ? fs::path(data.cache_folder) : own, is_named,
                                      /*writes=*/!plans() || (is_named && opens_data())},
                   plans() ? alone() : world);
  }
  return std::make_unique<Corpus>(
      data,
      DataContext{.sequence_length = sequence_length_for(spec, config.sequence_length),
                  .vocab_size = spec.vocab,
                  .seed = uint32_t(config.seed),
                  .tokenizer = tokenizer.get(),
                  .threads = choose_threads(config.common.threads).count},
      &*cache_);
}

const Corpus& Job::documents(const ModelSpec& spec) {
  if (corpus) return *corpus;
  settle_document_rules(config.data.documents, tokenizer.get(), model.end_tokens,
                        spec.learned_positions);
  corpus = open_corpus(config.data, spec);
  return *corpus;
}

// The resumed run's training data, or else this run's if those files are gone.
const Corpus& Job::earlier_corpus() {
  const Corpus& present = documents(model.spec);
  const DataConfig before = parse_run_config(upgraded_settings(earlier_settings)).data;
  DataConfig data = config.data;
  data.paths = before.paths;
  data.train_paths = before.train_paths;
  const bool is_other =
      (data.paths != config.data.paths || data.train_paths != config.data.train_paths) &&
      data.paths.empty() == config.data.paths.empty() && can_open_again(data);
  if (is_other && !earlier_corpus_) earlier_corpus_ = open_corpus(data, model.spec);
  return earlier_corpus_ ? *earlier_corpus_ : present;
}

// Release 0.1.0 stored no places, so they are worked out from its flags and files.
std::optional<BlendState> Job::earlier_blend() {
  if (!resumes()) return std::nullopt;
  const Manifest& stored = source->manifest().value();
  if (stored.training_blend) return stored.training_blend;
  const RunConfig before = parse_run_config(upgraded_settings(earlier_settings));
  if (before.data.mock) return std::nullopt;
  const Corpus& old = earlier_corpus();
  if (!earlier_corpus_) require_same_weights(*this);
  require_same_files(*this, old.digest(Split::kTrain), old.describe(Split::kTrain));
  BlendCursor cursor(old.first_state(Split::kTrain, earlier_recipe.value().samples));
  BlendState state = cursor.seek(first_sample());
  state.seed = before.seed;
  state.sequence_length = earlier_recipe.value().sequence_length;
  if (state.period > 0) state.plain_passes = ceil_div(earlier_recipe.value().samples, state.period);
  return state;
}

// `first` is the state in which a new run with these flags would begin.
BlendState Job::continue_blend(BlendState first) {
  const std::optional<BlendState> earlier = earlier_blend();
  if (!earlier) return first;
  const bool is_same_order =
      earlier->seed == first.seed && earlier->sequence_length == first.sequence_length;
  if (is_same_order && earlier->has_same_blend(first)) return *earlier;

  const auto sources = corpus->sources(Split::kTrain);
  std::set<fs::path> old_paths;
  for (const std::string& path : training_paths(parse_run_config(earlier_settings).data))
    old_paths.insert(fs::weakly_canonical(fs::absolute(path)));
  // A source that had no weight is not among those that are known.
  const bool is_any_gone = std::ranges::any_of(
      earlier->sources,
      [&](const BlendState::Source& known) { return known.share > 0 && !first.find(known.id); });
  int64_t added = 0;
  std::string change;
  for (size_t i = 0; i < sources.size(); ++i) {
    first.sources[i].planned = sources[i].second;  // So that no document recurs within a pass.
    if (earlier->find(first.sources[i].id)) continue;
    ++added;
    if (is_any_gone && old_paths.contains(fs::weakly_canonical(fs::absolute(sources[i].first))))
      change = fmt::format("{} is not as that run found it", sources[i].first);
  }
  if (added == std::ssize(sources))
    change =
        fmt::format("the training data is not that run's, which was {}", source->manifest()->data);
  if (!change.empty()) accept_or_refuse(*this, change);
  if (!earlier->has_same_blend(first) && added < std::ssize(sources))
    keep_held_out_data(*earlier, first);

  if (!is_same_order) {
    warn_of("resume-differs",
            "another --seq-length or --seed gives the data a new order, which may repeat text that "
            "the run has seen");
    return BlendState{.next = earlier->next}.followed_by(std::move(first));
  }
  info("a new blend begins after sample {}: {} of its {} go on from their places, and {} new",
       human_count(earlier->next), std::ssize(sources) - added,
       count_of(std::ssize(sources), "data set"),
       added == 1 ? "1 is" : fmt::format("{} are", added));
  return earlier->followed_by(std::move(first));
}

// Validation losses stay comparable across a change of the blend.
void Job::keep_held_out_data(const BlendState& earlier, const BlendState& now) {
  DataConfig before = parse_run_config(earlier_settings).data;
  const auto [train_share, valid_share, test_share] =
      parse_split(before.split.empty() ? kDefaultSplit : before.split);
  if (before.paths.empty() || config.data.paths.empty() || !config.data.held_out_paths.empty() ||
      valid_share + test_share == 0)
    return;
  // A file that has moved is known by its tokens.
  const PathList old = parse_paths("--data-path", before.paths);
  const auto sources = corpus->sources(Split::kTrain);
  before.paths = path_words(before.paths);
  for (size_t i = 0; old.paths.size() == earlier.active() && i < old.paths.size(); ++i) {
    if (const BlendState::Source* same = now.find(earlier.sources[i].id))
      before.paths[old.weights.empty() ? i : 2 * i + 1] = sources[same - now.sources.data()].first;
  }
  if (!can_open_again(before)) {
    return warn_of(
        "resume-differs",
        "the earlier blend's files are gone, so the validation data follows the new one; "
        "--held-out-data-path can name them");
  }
  assume("--held-out-data-path", before.paths, "the earlier blend");
  stored_settings = settings_to_store(settings, config);
  corpus = open_corpus(config.data, model.spec);
  info("the validation data stays that of the earlier blend; --held-out-data-path changes it");
}

void Job::open_documents() {
  documents(model.spec);
  const auto serve = [&](Split split, const BlendState& state, int64_t samples) {
    std::unique_ptr<Blend> blend = corpus->blend(split, state, samples);
    const OrderBytes bytes = blends_.emplace_back(blend.get())->order_bytes();
    order_bytes = {order_bytes.stored + bytes.stored,
                   std::max(order_bytes.to_build, bytes.to_build)};
    return blend;
  };
  if (config.data.mock) {
    train = corpus->shuffled(Split::kTrain, recipe.samples);
  } else {
    BlendState state = corpus->first_state(Split::kTrain, samples_to_plan(config, recipe));
    if (std::ranges::any_of(state.sources, [](auto& each) { return !each.id.ends_with("-0"); }))
      warn_of("odd-data",
              "the blend has the same tokens twice, so their samples come in pairs; "
              "list them once, with a larger weight");
    if (opens_data()) state = continue_blend(std::move(state));
    train = serve(Split::kTrain, state, recipe.samples);
    train_blend = blends_.back();
  }
  train_size = corpus->describe(Split::kTrain);
  data_digest = corpus->digest(Split::kTrain);
  const std::string passes =
      fmt::format("{:.3g}", double(recipe.samples) / double(train->samples_per_epoch()));
  info("training data: {}; the run makes {} {} over it", train_size, passes,
       passes == "1" ? "pass" : "passes");

  // The sample counts are computed as in Megatron, because the order of the samples depends on
  // them.
  const auto open_held_out = [&](Split split, int64_t evaluations,
                                 int64_t& samples) -> std::unique_ptr<Dataset> {
    const int64_t available = corpus->samples_per_epoch(split), batch = recipe.batch.full;
    const int64_t usual = config.data.mock ? 0 : std::min(available, 100 * batch);
    samples = config.eval_iterations ? std::min<int64_t>(*config.eval_iterations, 1 << 24) * batch
                                     : usual;
    if (split == Split::kValid && (samples > 0 || !config.eval_iterations) && !config.data.mock) {
      info("validation data: {}", corpus->describe(split));
    }
    if (available == 0 || samples == 0) return nullptr;
    if (config.data.mock) return corpus->shuffled(split, evaluations * samples);
    if (split == Split::kValid && !config.eval_iterations && samples == available) {
      validates_in_full = true;
      evaluations = 1;
    }
    BlendState state = corpus->first_state(split, evaluations * samples);
    const auto stored = resumes() ? source->manifest()->validation_blend : std::nullopt;
    if (split == Split::kValid && (!validates_in_full || config.keep_best) && stored &&
        stored->has_same_blend(state) && stored->start == 0 && stored->seed == state.seed &&
        stored->sequence_length == state.sequence_length)
      state = *stored;
    std::unique_ptr<Blend> blend = serve(split, state, evaluations * samples);
    if (split == Split::kValid) validation_blend = blend.get();
    return blend;
  };
  validation = open_held_out(Split::kValid, recipe.iterations / config.eval_interval + 1,
                             validation_samples);
  test = open_held_out(Split::kTest, 1, test_samples);

  const fs::path& folder = cache_.value().options().folder;
  std::error_code unset;
  int64_t lacking = order_bytes.stored;
  for (const std::string& name : names_in(folder)) {
    std::error_code gone;
    if (name.ends_with(".order")) lacking -= int64_t(fs::file_size(folder / name, gone));
  }
  if (const auto space = space_at(folder.empty() ? fs::temp_directory_path(unset) : folder);
      needs_weights() && lacking > DataCache::kWorthKeeping && space && space->free < lacking) {
    throw Error(
        Status::kRefused, cause::kDiskFull,
        fmt::format("the samples' order takes {}, and the disk of {} has {} free; free some "
                    "space, or name another disk with --data-cache-path",
                    human_bytes(lacking), folder.empty() ? "TMPDIR" : folder.string(),
                    human_bytes(space->free)));
  }
}

// A plan is often made away from the data, and never tokenises it.
void Job::measure_orders() {
  if (!can_open_again(config.data) || needs_tokenizer(config.data) ||
      (config.data.paths.empty() && config.data.train_paths.empty()))
    return;
  try {
    if (config.epochs) {
      config.epoch.samples = documents(model.spec).samples_per_epoch(Split::kTrain);
      recipe.samples = std::llround(*config.epochs * double(config.epoch.samples));
      recipe.iterations = std::max<int64_t>(1, recipe.batch.steps_for(recipe.samples));
    }
    open_documents();
  } catch (const Error& error) {
    warn_of("odd-data", "this job could not start here: {}", error.what());
  }
}

void Job::prepare_orders() {
  corpus.reset();
  earlier_corpus_.reset();
  for (Blend* blend : blends_)
    blend->use_cache(cache_.value(), choose_threads(config.common.threads).count);
  cache_.value().prune();
  if (destination && fs::exists(fs::path(config.save) / kCacheName))
    destination->keep_private(kCacheName);
  cache_.reset();
}

}  // namespace megalith
