// The model of a Job: a loaded one, one from a config.json, or one from the flags.
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/peft/adapter.h"
#include "io/whole_file.h"
#include "train/job/job.h"
#include "train/job/long_context.h"
#include "train/job/tuning.h"
#include "train/job/untrained_tokens.h"
#include "train/resume/foreign_run.h"
#include "train/resume/same_run.h"

namespace megalith {
namespace {

constexpr int64_t kAnyVocabulary = 1 << 16;  // For --print-config, which does not show it.

}  // namespace

void Job::open_model_config() {
  if (config.model_config.empty()) return;
  const std::string& name = config.model_config;
  const bool is_file = fs::is_regular_file(name);
  const fs::path folder =
      is_file ? fs::absolute(name).parent_path() : locate_model(name, HubFiles::kShape);
  const ModelConfig given_model =
      is_file ? parse_model_config(read_bytes(name), name) : read_model_config(folder);
  if (source) {
    ModelSpec loaded = source->config().spec.base();
    // A run may have lengthened the context, or added tokens.
    const RotarySpec rotary = long_range_rotary(given_model.spec).value_or(RotarySpec());
    const bool has_lengthened =
        resumes() && (loaded.max_positions > given_model.spec.max_positions || config.yarn_factor ||
                      with_rotary_flags(config.model, rotary) != rotary);
    loaded.max_positions = given_model.spec.max_positions;
    for (size_t i = 0;
         has_lengthened && i < std::min(loaded.blocks.size(), given_model.spec.blocks.size()); ++i)
      loaded.blocks[i].attention.rotary = given_model.spec.blocks[i].attention.rotary;
    if (resumes()) loaded.vocab = std::min(loaded.vocab, given_model.spec.vocab);
    if (loaded == given_model.spec.base()) return;
    refuse("--model-config {} contradicts the loaded model ({}); leave the flag out{}", name,
           describe(source->config().spec),
           long_range_rotary(loaded) != long_range_rotary(given_model.spec)
               ? ", and give new rotary settings as flags, such as --rotary-base"
               : "");
  }
  if (given_model.is_tower)
    info("{} starts from random weights, so only its text model is made", name);
  fresh_ = text_model_of(given_model);
  if (!is_file || fs::path(name).filename() == "config.json") fresh_folder_ = folder;
  if (!fresh_->without_effect.empty())
    info("no effect here, in config.json: {}", join(fresh_->without_effect, ", "));
  const Json json = parse_json(fresh_->text, name);
  if (const auto deviation = JsonObject(json, name).find<double>("initializer_range"))
    assume("--init-method-std", {fmt::format("{}", *deviation)}, name);
}

// A loaded model is in 4 bits already if it is to be. One that a plan describes is not.
void Job::choose_adapters(ModelSpec& spec, const ModelConfig& base) const {
  spec.lora = choose_lora(config.lora, base);
  if (config.lora.base.in_4bit && !spec.four_bit) spec.four_bit = FourBitSpec();
}

void Job::choose_model(TuningSetup& tuning) {
  const int64_t new_tokens = tuning.add_special_tokens();
  if (opens_data()) require_same_tokenizer(*this);
  if (source) {
    model = source->config();
    lengthen_context(*this);
    model.spec = confirmed_spec(flags_to_confirm(*source, given), model.spec);
    choose_adapters(model.spec, model);
    if (new_tokens > 0) {
      const int64_t vocab = model.spec.vocab;
      model.spec.vocab = tokenizer ? std::max(vocab, tokenizer->vocab_size()) : vocab + new_tokens;
      if (model.spec.vocab > vocab && model.spec.lora && model.spec.per_layer_size > 0)
        refuse(
            "an adapter cannot hold new rows of this model's per-layer embedding; use tokens that "
            "it has, or tune it without --lora-rank");
    }
    if (!model.spec.lora && opens_data() && keeps_its_weights(config))
      side_files.merge(source->other_files());
    tuning.read(model.spec.vocab, model.spec.max_positions, model.end_tokens);
    if (model.spec.lora) {
      choose_trainable_tokens(
          *this, new_tokens, {tuning.tokens_used(), tuning.tokens_counted(), tuning.end_of_turn()});
    }
    choose_recipe(model.spec, tuning);
    if (!resumes() && earlier_state()) require_same_recipe(*this);
    return;
  }
  const DataConfig& data = config.data;
  if (opens_data() && data.paths.empty() && data.train_paths.empty() && !data.mock) {
    refuse("there is nothing to train on; add --data-path FILE");
  }
  if (fresh_) return choose_fresh_model(tuning);
  if (!tokenizer && !config.model.vocab && purpose != Purpose::kPrint) {
    // A mistyped path also ends up here, and the error should then name the path.
    if (opens_data() && !tuning.has_examples())
      const Corpus readable(data, {.sequence_length = 1, .vocab_size = INT32_MAX});
    refuse(
        "the vocabulary's size is unknown; name the data's tokenizer with --tokenizer-model or "
        "--tokenizer-type, or give --vocab-size");
  }
  if (tokenizer && config.model.vocab && *config.model.vocab < tokenizer->vocab_size()) {
    refuse("--vocab-size {} is below the tokenizer's {}; leave the flag out", *config.model.vocab,
           tokenizer->vocab_size());
  }
  const int64_t vocab = tokenizer ? tokenizer->vocab_size() : kAnyVocabulary;
  tuning.read(config.model.vocab.value_or(vocab),
              config.model.max_positions.value_or(int64_t(kSize.most)), {});
  if (config.model.experts.count > 1 && given.settings.contains("--deepspeed"))
    refuse(
        "Megatron-DeepSpeed's experts drop tokens, and Megalith's do not; leave --deepspeed out");
  config.model.experts.has_choice_bias = config.router.moves_bias;
  ModelSpec spec = new_spec(config.model, vocab, config.sequence_length.value_or(256));
  choose_adapters(spec, make_model_config(spec, {}, {}));
  choose_recipe(spec, tuning);
  model = make_model_config(spec.base(), recipe.dropout,
                            tokenizer ? tokenizer->end_of_document() : std::nullopt);
  model.spec = spec;
  if (spec.lora) choose_trainable_tokens(*this, 0, {});
  if (model.family == "megalith" && keeps_its_weights(config)) {
    warn_of(
        "megalith-only",
        "no Hugging Face class has this architecture, so only Megalith will open its checkpoints");
  }
}

void Job::choose_fresh_model(TuningSetup& tuning) {
  model = fresh_.value();
  model.spec = confirmed_spec(given.stated(), model.spec);
  // A model's own tokenizer may have marks for images that its text model lacks.
  const bool is_own =
      !fresh_folder_.empty() && holds_tokenizer(fresh_folder_) &&
      (config.tokenizer.type + config.tokenizer.model + config.tokenizer.vocab_file).empty();
  if (tokenizer && !is_own && tokenizer->vocab_size() > model.spec.vocab) {
    refuse(
        "{} has a vocab_size of {}, and the tokenizer has {} tokens; raise vocab_size, or name the "
        "model's own tokenizer with --tokenizer-model",
        config.model_config, model.spec.vocab, tokenizer->vocab_size());
  }
  choose_adapters(model.spec, model);
  tuning.read(model.spec.vocab, model.spec.max_positions, model.end_tokens);
  if (model.spec.lora) choose_trainable_tokens(*this, 0, {});
  choose_recipe(model.spec, tuning);
}

void Job::choose_recipe(const ModelSpec& spec, const TuningSetup& tuning) {
  if (config.epochs && !tuning.has_examples() && opens_data())
    config.epoch.samples = documents(spec).samples_per_epoch(Split::kTrain);
  recipe = make_recipe(config, spec, source || fresh_ ? &model.dropout : nullptr, world.size());
}

}  // namespace megalith
