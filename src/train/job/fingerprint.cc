#include "train/job/fingerprint.h"

#include <set>

#include "base/strings.h"

namespace megalith {
namespace {

constexpr int64_t kSamples = 16;

std::string digest_of(std::string_view bytes) { return FileDigest::of(bytes).xxh3; }

std::string digest_of_first_samples(const Job& job) {
  const Dataset& data = *job.train;
  const int64_t length = job.recipe.sequence_length,
                first = job.train_blend ? job.first_sample() : 0;
  const int64_t count = std::min(kSamples, data.size());
  std::vector<int32_t> tokens(count * length), unused(length);
  std::vector<float> weights(length);
  for (int64_t i = 0; i < count; ++i) {
    data.read(first + i,
              {std::span(tokens).subspan(i * length, length), unused, unused, unused, weights});
  }
  return digest_of(as_chars(std::span(tokens)));
}

// Hashes pages from all over the first few files. That is enough, since two models of one shape
// differ nearly everywhere.
std::string digest_of_some_pages(const fs::path& folder) {
  constexpr size_t kFiles = 4, kPage = 4096;
  std::set<fs::path> files;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.extension() == ".safetensors" || path.filename().string().starts_with("pytorch_model"))
      files.insert(path);
  }
  std::string pages;
  for (size_t count = 0; const fs::path& path : files) {
    if (++count > kFiles) break;
    const MappedFile file(path);
    for (size_t i = 0; i < kSamples; ++i)
      pages += file.bytes().substr(file.bytes().size() * i / kSamples, kPage);
  }
  return digest_of(pages);
}

}  // namespace

void require_one_job(const Job& job) {
  if (job.world.size() == 1) return;
  const std::optional<RunState> earlier = job.earlier_state();
  const auto either = [](bool given) { return given ? "given" : "not given"; };
  std::vector<std::pair<std::string, std::string>> facts{
      {"the layout", describe(job.recipe.layout, job.model.spec.layers())},
      {"the model", describe(job.model.spec)},
      {"--save", either(job.destination.has_value())},
      {"--no-save", either(!keeps_its_weights(job.config))},
      {"--load", earlier ? fmt::format("at iteration {}", earlier->iteration)
                         : either(job.source.has_value())},
      {"--exit-duration-in-mins", either(job.config.exit_minutes.has_value())},
      {"--log-completions", either(!job.config.grpo.completions_file.empty())},
      {"--load-in-4bit", either(job.model.spec.four_bit.has_value())},
      {"--no-save-optim", either(job.config.skip_saving_optimizer)},
      {"--no-load-optim", either(job.config.skip_loading_optimizer)},
      {"--no-async-save", either(job.config.blocks_to_save)},
      {"--reschedule", either(job.config.reschedules)},
      {"--exit-interval", std::to_string(job.config.exit_interval.value_or(0))}};
  for (const auto& [flag, values] : job.stored_settings) {
    if (flag.ends_with("-path") || flag == "--log-interval") continue;
    facts.emplace_back(flag, values.empty() ? "given" : join(values, " "));
  }
  facts.insert(facts.end(), {{"the hash of the model's config.json",
                              digest_of(saved_config_text(job.model, job.recipe.type))},
                             {"the hash of the loaded weights",
                              job.source ? digest_of_some_pages(job.source->folder()) : ""},
                             {"the training data", job.train_size},
                             {"the number of held-out samples",
                              fmt::format("{} and {}", job.validation ? job.validation_samples : 0,
                                          job.test ? job.test_samples : 0)},
                             {"the hash of the first samples", digest_of_first_samples(job)}});
  require_same(job.world, facts);
}

}  // namespace megalith
