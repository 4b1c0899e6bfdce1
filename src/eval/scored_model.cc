#include "eval/scored_model.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "checkpoint/loaded_model.h"
#include "config/recipe.h"

namespace megalith {

ScoredModel::ScoredModel(const EvalConfig& config, const Checkpoint& checkpoint, Backend& backend)
    : config(config),
      checkpoint(checkpoint),
      backend(backend),
      context(sequence_length_for(
          checkpoint.config().spec,
          config.sequence_length.value_or(checkpoint.config().spec.max_positions))),
      tokenizer(open_tokenizer(config.tokenizer, checkpoint.tokenizer_nearby())),
      encoder(tokenizer.get(), config.data.examples, checkpoint.config().end_tokens) {
  if (!tokenizer) refuse("{} has no tokenizer; name one with --tokenizer-model", config.load);
  encoder.require_format();
  info("format: {}", encoder.describe());
}

void ScoredModel::run(int64_t count, int64_t positions,
                      const std::function<void(int64_t, Request&)>& start,
                      const std::function<void(int64_t, const Request&)>& done) const {
  constexpr int64_t kLabelsInPass = 256;
  LoadedModel model(checkpoint, backend, config.precision.type(),
                    {.slots = std::min(config.batch_size, count),
                     .positions = positions,
                     .dmc = choose_dmc(config.dmc, checkpoint, config.load),
                     .max_labels = config.task == EvalTask::kGeneration ? 0 : kLabelsInPass});
  Engine engine(model.decoder());
  Progress progress("scoring sequences", count);
  std::map<int64_t, Request> running;
  std::vector<int64_t> ended;
  for (int64_t next = 0; next < count || !running.empty();) {
    for (; next < count && std::ssize(running) < 2 * config.batch_size; ++next) {
      Request& request = running[next];
      start(next, request);
      request.end = [&, next](Ending ending, const Compression&) {
        if (ending == Ending::kNotFinite) fail_on_logits();
        if (ending != Ending::kDone)
          fail("a row does not fit in the KV cache; use --bf16, or lower --seq-length");
        ended.push_back(next);
      };
      engine.submit(request);
    }
    engine.step();
    for (const int64_t index : std::exchange(ended, {}))
      done(index, running.extract(index).mapped());
    progress.update(next - std::ssize(running));
  }
}

void ScoredModel::report_long_rows(const ModelScores& scores, std::string_view way_out) const {
  const auto is_left_out = [](const RowScore& row) { return row.fields.empty(); };
  const int64_t count = std::ranges::count_if(scores.rows, is_left_out);
  if (count == 0) return;
  const std::string why =
      fmt::format("too long for a context of {} tokens, or have nothing to score, such as {}; {}",
                  context, std::ranges::find_if(scores.rows, is_left_out)->place, way_out);
  if (count == std::ssize(scores.rows)) refuse("all the rows are {}", why);
  warn_of("data-left-out", "{} of {} are left out, since they are {}", human_count(count),
          count_of(std::ssize(scores.rows), "row"), why);
}

}  // namespace megalith
