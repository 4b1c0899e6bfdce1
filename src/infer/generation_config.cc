#include "infer/generation_config.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/log.h"
#include "base/strings.h"
#include "io/json.h"

namespace megalith {
namespace {

// A key that would change the generated text and that we do not implement.
struct Unsupported {
  enum When { kAlways, kSampling, kGreedy, kEnding };

  std::string_view key;
  When when = kAlways;
  double neutral = 0;  // The number that turns it off. So do null, false and an empty list.
};

constexpr double kNoNumber = -1;
constexpr Unsupported kUnsupported[] = {
    {"num_beams", Unsupported::kAlways, 1},
    {"num_return_sequences", Unsupported::kAlways, 1},
    {"guidance_scale", Unsupported::kAlways, 1},
    {"encoder_repetition_penalty", Unsupported::kAlways, 1},
    {"forced_bos_token_id", Unsupported::kAlways, kNoNumber},
    {"forced_eos_token_id", Unsupported::kAlways, kNoNumber},
    {"no_repeat_ngram_size"},
    {"encoder_no_repeat_ngram_size"},
    {"bad_words_ids"},
    {"force_words_ids"},
    {"constraints"},
    {"sequence_bias"},
    {"suppress_tokens"},
    {"begin_suppress_tokens"},
    {"exponential_decay_length_penalty"},
    {"token_healing"},
    {"watermarking_config"},
    {"dola_layers"},
    {"max_time"},
    {"penalty_alpha", Unsupported::kGreedy},
    {"min_p", Unsupported::kSampling},
    {"top_h", Unsupported::kSampling},
    {"typical_p", Unsupported::kSampling, 1},
    {"epsilon_cutoff", Unsupported::kSampling},
    {"eta_cutoff", Unsupported::kSampling},
    {"min_length", Unsupported::kEnding},
    {"min_new_tokens", Unsupported::kEnding},
};

constexpr std::string_view kWayOut = "or add --ignore-generation-config";

class Reader {
 public:
  Reader(const Json& json, const fs::path& path, const Settings& typed)
      : file_(json, path), typed_(typed) {}

  void read_sampling(Sampling& sampling, bool always_samples) {
    // Any sampling flag turns sampling on. The defaults are those of transformers.
    const bool draws = file_.get(use("do_sample"), false) || always_samples ||
                       typed_.contains("--top-k") || typed_.contains("--top-p");
    take("--temperature", "temperature", kAny, 1.0, sampling.temperature);
    if (!draws && !typed_.contains("--temperature")) sampling.temperature = 0;
    use("top_k");
    use("top_p");
    if (sampling.temperature > 0) {
      take("--top-k", "top_k", {0, kSize.most}, int64_t{always_samples ? 0 : 50}, sampling.top_k);
      take("--top-p", "top_p", kFraction, 1.0, sampling.top_p);
    }
    take("--repetition-penalty", "repetition_penalty", {0.01, 100}, 1.0,
         sampling.repetition_penalty);
  }

  void read_stopping(GenerateConfig& config) {
    use("max_new_tokens");
    use("max_length");
    if (!config.max_new_tokens) config.max_new_tokens = number<int64_t>("max_new_tokens", kSize);
    if (!config.max_new_tokens) config.max_length = number<int64_t>("max_length", kPositive);
    if (!file_.has(use("stop_strings")) || typed_.contains("--stop")) return;
    const Json& stops = file_.at("stop_strings");
    for (const Json& stop : stops.is_array() ? stops : Json::array({stops})) {
      if (!stop.is_string() || stop.get<std::string>().empty()) refuse_value("stop_strings");
      config.stops.push_back(stop.get<std::string>());
    }
  }

  void refuse_unsupported(const GenerateConfig& config) {
    const bool draws = config.sampling.temperature > 0;
    const bool applies[] = {true, draws, !draws, !config.ignore_end};
    Values named;
    for (const auto& [name, when, neutral] : kUnsupported) {
      const std::string key = use(std::string(name));
      if (!file_.has(key) || !applies[when]) continue;
      const Json& value = file_.at(key);
      const bool off = value.is_number()    ? value.get<double>() == neutral
                       : value.is_boolean() ? !value.get<bool>()
                                            : value.empty();
      if (!off) named.push_back(fmt::format("\"{}\": {:.40}", key, dump_json(value)));
    }
    if (named.empty()) return;
    refuse("{} has {}, which Megalith cannot follow; remove that from the file, {}", file_.origin(),
           join(named, ", "), kWayOut);
  }

  void list_the_rest() const {
    Values rest;
    for (const auto& item : file_.json().items()) {
      if (!used_.contains(item.key()) && !item.value().is_null()) rest.push_back(item.key());
    }
    if (rest.empty()) return;
    info("no effect here, in generation_config.json: {:.500}", on_one_line(join(rest, ", ")));
  }

 private:
  std::string use(const std::string& key) { return *used_.insert(key).first; }

  [[noreturn]] void refuse_value(const std::string& key) const {
    refuse("{} has \"{}\": {:.40}, which is out of range; mend it, {}", file_.origin(), key,
           dump_json(file_.at(key)), kWayOut);
  }

  template <typename T>
  std::optional<T> number(const std::string& key, Range range) const {
    const std::optional<T> value = file_.find<T>(key);
    if (value && (double(*value) < range.least || double(*value) > range.most)) refuse_value(key);
    return value;
  }

  template <typename T>
  void take(const std::string& flag, const std::string& key, Range range, T fallback, T& target) {
    use(key);
    if (!typed_.contains(flag)) target = number<T>(key, range).value_or(fallback);
  }

  JsonObject file_;
  const Settings& typed_;
  std::set<std::string> used_ = {"bos_token_id", "eos_token_id", "pad_token_id",
                                 "transformers_version", "_from_model_config"};
};

}  // namespace

void follow_generation_config(const fs::path& path, const Settings& typed, GenerateConfig& config,
                              bool always_samples) {
  if (!fs::exists(path)) return;
  const Json json = read_json(path);
  Reader reader(json, path, typed);
  reader.read_sampling(config.sampling, always_samples);
  reader.read_stopping(config);
  reader.refuse_unsupported(config);
  reader.list_the_rest();
  const Sampling& sampling = config.sampling;
  info("sampling, from generation_config.json and the flags: {}, repetition penalty {}",
       sampling.temperature == 0
           ? "greedy"
           : fmt::format("temperature {}, top-k {}, top-p {}", sampling.temperature, sampling.top_k,
                         sampling.top_p),
       sampling.repetition_penalty);
}

}  // namespace megalith
