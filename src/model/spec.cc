#include "model/spec.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/ops/delta_net.h"
#include "base/strings.h"
#include "model/linears.h"

namespace megalith {

namespace {

void require_within(std::string_view origin, std::string_view what, int64_t value, int64_t most) {
  if (value < 1 || value > most) {
    refuse("{}: {} is {}; it must be from 1 to {}", origin, what, value, human_count(most));
  }
}

void validate(const NormSpec& norm, std::string_view origin) {
  if (!(norm.epsilon > 0)) {
    refuse("{}: the norm's epsilon is {}; it must be above 0", origin, norm.epsilon);
  }
}

void validate(const AttentionSpec& attention, std::string_view origin) {
  const Heads& heads = attention.heads;
  require_within(origin, "the number of attention heads", heads.query, 1 << 10);
  require_within(origin, "the number of key and value heads", heads.kv, heads.query);
  require_within(origin, "the head size", heads.size, 1 << 10);
  if (heads.query % heads.kv != 0) {
    refuse("{}: {} key and value heads do not divide {} attention heads; use a divisor of {}",
           origin, heads.kv, heads.query, heads.query);
  }
  if (!(std::isnormal(float(attention.query_scale.factor)) && attention.query_scale.factor > 0 &&
        attention.soft_cap >= 0))
    refuse("{}: attention's scale and its soft cap must be finite and above 0", origin);
  if (const std::optional<LatentSpec>& latent = attention.latent) {
    if (latent->query_rank != 0)
      require_within(origin, "the queries' rank", latent->query_rank, 1 << 16);
    require_within(origin, "the rank of the keys and values", latent->kv_rank, 1 << 16);
    require_within(origin, "the part of a head that does not turn", latent->head.plain, heads.size);
    require_within(origin, "the size of a value head", latent->head.value, heads.size);
  }
  if (!attention.rotary) return;
  const RotarySpec& rotary = *attention.rotary;
  if (rotary.channels < 2 || rotary.channels > heads.size || rotary.channels % 2 != 0) {
    refuse(
        "{}: rotary positions would turn {} of a head's {} channels, and they turn in pairs; "
        "change the head size or the rotary fraction",
        origin, rotary.channels, heads.size);
  }
  if (!(rotary.base > 0 && rotary.factor > 0) ||
      (rotary.original_positions > 0 && !(rotary.low_freq_factor < rotary.high_freq_factor))) {
    refuse(
        "{}: the rotary base ({}) and factor ({}) must be above 0, and the low frequency factor "
        "below the high one",
        origin, rotary.base, rotary.factor);
  }
  const auto is_positive = [](double x) { return x > 0; };
  if (!std::ranges::all_of(rotary.divisors, is_positive) ||
      !std::ranges::all_of(rotary.short_divisors, is_positive) || !std::isfinite(rotary.magnitude))
    refuse("{}: the settings of its rotary scaling must be above 0", origin);
  MEGALITH_CHECK(attention.query_scale == QueryScale() || rotary.channels == heads.size);
}

void validate(const DeltaNetSpec& net, std::string_view origin) {
  require_within(origin, "the number of linear value heads", net.value_heads, 1 << 10);
  require_within(origin, "the number of linear key heads", net.key_heads, net.value_heads);
  require_within(origin, "the size of a linear key head", net.key_size, 256);
  require_within(origin, "the size of a linear value head", net.value_size, 256);
  require_within(origin, "the convolution's kernel size", net.taps, op::kMostTaps);
  if (net.value_heads % net.key_heads != 0)
    refuse("{}: {} linear key heads do not divide {} linear value heads", origin, net.key_heads,
           net.value_heads);
}

void validate(const ExpertsSpec& experts, std::string_view origin) {
  require_within(origin, "the number of experts", experts.count, 1 << 10);
  require_within(origin, "the number of experts that a token chooses", experts.top_k,
                 experts.count);
  require_within(origin, "an expert's hidden size", experts.hidden_size, 1 << 18);
  const Scoring& scoring = experts.scoring;
  if (!(std::isnormal(scoring.factor) && scoring.factor > 0))
    refuse("{}: the factor of the experts' weights must be finite and above 0", origin);
  if (!scoring.is_sigmoid && (scoring.groups != 0 || experts.has_choice_bias)) {
    refuse(
        "{}: groups of experts and expert bias need sigmoid scores; add "
        "--moe-router-score-function sigmoid",
        origin);
  }
  if (scoring.groups == 0) return;
  require_within(origin, "the number of groups of experts", scoring.groups,
                 std::min(experts.count, Scoring::kMostGroups));
  require_within(origin, "the number of groups that a token chooses", scoring.top_groups,
                 scoring.groups);
  const int64_t size = experts.count / scoring.groups;
  if (experts.count % scoring.groups != 0 || scoring.top_groups * size < experts.top_k ||
      scoring.group_best < 1 || scoring.group_best > size) {
    refuse(
        "{}: a token cannot choose {} of {} experts from {} of {} equal groups; change the groups",
        origin, experts.top_k, experts.count, scoring.top_groups, scoring.groups);
  }
}

}  // namespace

void validate(const ModelSpec& spec, std::string_view origin) {
  require_within(origin, "the vocabulary size", spec.vocab, 1 << 24);
  require_within(origin, "the hidden size", spec.hidden_size, 1 << 18);
  require_within(origin, "the number of positions", spec.max_positions, 1 << 24);
  validate(spec.final_norm, origin);
  for (int64_t common = 1; const LayerSpec& layer : spec.blocks) {
    if (layer.experts) validate(*layer.experts, origin);
    if (layer.has_mlp())
      require_within(origin, "the MLP's hidden size", layer.mlp.hidden_size, 1 << 20);
    validate(layer.norm, origin);
    validate(layer.attention, origin);
    // The KV cache is allocated in blocks of that width.
    common = std::lcm(common, layer.attention.heads.size);
    require_within(origin, "the least common multiple of the head sizes", common, 1 << 12);
    if (layer.delta_net) validate(*layer.delta_net, origin);
  }
  if (spec.per_layer_size != 0)
    require_within(origin, "the size of a layer's own input", spec.per_layer_size, 1 << 12);
  if (!(spec.logit_scale > 0 && std::isfinite(spec.logit_scale) && spec.logit_cap >= 0))
    refuse("{}: the logits' scale and their soft cap must be above 0", origin);
  if (spec.count_delta_nets() == spec.layers())
    refuse("{}: no layer has full attention, and Megalith needs one", origin);
}

std::string describe(const ModelSpec& spec) {
  constexpr const char* kActivations[] = {"GELU (tanh)", "GELU", "SwiGLU", "GeGLU"};
  constexpr const char* kPositions[] = {"learned", "rotary", "no"};
  const LayerSpec& first = spec.blocks.at(0);
  const Heads& heads = spec.heads();
  std::string text =
      fmt::format("{} layers, width {}, {} heads of {}{}, {} {}, {}, {} positions, vocabulary {}",
                  spec.layers(), spec.hidden_size, heads.query, heads.size,
                  heads.group() > 1 ? fmt::format(" in {} groups", heads.kv) : "",
                  kActivations[int(first.mlp.activation)],
                  first.experts ? first.experts->hidden_size : first.mlp.hidden_size,
                  first.norm.kind == NormKind::kLayer ? "LayerNorm" : "RMSNorm",
                  kPositions[int(spec.positions())], human_count(spec.vocab));
  if (const int64_t window = spec.widest_window()) text += fmt::format(", window {}", window);
  if (first.attention.latent) text += ", latent attention";
  if (first.attention.has_sinks) text += ", attention sinks";
  if (const int64_t count = spec.count_delta_nets())
    text += fmt::format(", Gated DeltaNet in {}", count_of(count, "layer"));
  const auto has_experts = [](const LayerSpec& layer) { return layer.experts.has_value(); };
  if (const auto layer = std::ranges::find_if(spec.blocks, has_experts);
      layer != spec.blocks.end()) {
    const ExpertsSpec& experts = *layer->experts;
    text += fmt::format(", {} with {} of {} experts by {}",
                        count_of(std::ranges::count_if(spec.blocks, has_experts), "layer"),
                        experts.top_k, experts.count,
                        experts.scoring.is_sigmoid   ? "sigmoid"
                        : experts.scoring.normalises ? "softmax"
                                                     : "a softmax over all");
    if (layer->has_mlp()) text += fmt::format(" and a shared one of {}", layer->mlp.hidden_size);
  }
  if (spec.lora) {
    text += fmt::format("; {} LoRA adapters of rank {}, alpha {}, dropout {}",
                        spec.lora.sites.size(), spec.lora.rank, spec.lora.alpha, spec.lora.dropout);
  }
  if (const TrainableTokens& tokens = spec.lora.tokens) {
    const auto count = int64_t(std::max(tokens.embedding.size(), tokens.head.size()));
    text += fmt::format(", and the rows of {}", count_of(count, "token"));
  }
  return text;
}

void ModelSpec::set_layers(int64_t count, const LayerSpec& layer, std::string_view origin) {
  require_within(origin, "the number of layers", count, 1 << 12);
  final_norm = layer.norm;
  blocks = std::vector<LayerSpec>(count, layer);
}

std::optional<RotarySpec> ModelSpec::first_rotary() const {
  for (const LayerSpec& layer : blocks) {
    if (layer.attention.rotary) return layer.attention.rotary;
  }
  return std::nullopt;
}

Positions ModelSpec::positions() const {
  return learned_positions ? Positions::kLearned
         : first_rotary()  ? Positions::kRotary
                           : Positions::kNone;
}

int64_t ModelSpec::widest_window() const {
  int64_t widest = 0;
  for (const LayerSpec& layer : blocks) widest = std::max(widest, layer.attention.window);
  return widest;
}

int64_t ModelSpec::count_delta_nets() const {
  return std::ranges::count_if(blocks,
                               [](const LayerSpec& layer) { return layer.delta_net.has_value(); });
}

std::optional<ExpertsSpec> ModelSpec::first_experts() const {
  for (const LayerSpec& layer : blocks) {
    if (layer.experts) return layer.experts;
  }
  return std::nullopt;
}

int64_t ModelSpec::idle_parameters() const {
  int64_t idle = 0;
  for (const LayerSpec& layer : blocks) {
    if (const auto& experts = layer.experts)
      idle += (experts->count - experts->top_k) * layer.parameters_of_an_expert(hidden_size);
  }
  return idle;
}

ModelSpec ModelSpec::base() const {
  ModelSpec plain = *this;
  plain.lora = {};
  plain.four_bit.reset();
  return plain;
}

double training_flops_per_token(const ModelSpec& spec, int64_t sequence_length) {
  // Each matmul is done once forward and twice backward, or once backward if its weight is frozen.
  const double passes = spec.lora ? 2 : 3;
  const auto length = double(sequence_length);
  double products =
      passes * double(spec.hidden_size * (spec.vocab + spec.layers() * spec.per_layer_size));
  for (const LayerSpec& layer : spec.blocks) {
    for (const LinearShape& linear : linears_of(spec, layer))
      products += passes * double(linear.in * linear.out());
    if (const auto& experts = layer.experts) {
      products += passes * double(experts->top_k * layer.parameters_of_an_expert(spec.hidden_size) +
                                  experts->count * spec.hidden_size);
    }
    if (const std::optional<DeltaNetSpec>& net = layer.delta_net) {
      // Three products with the state, and four within a chunk.
      products += 3 * double(net->value_heads *
                             (3 * net->key_size * net->value_size +
                              2 * op::DeltaRule::kChunk * (net->key_size + net->value_size)));
      continue;
    }
    const double window =
        layer.attention.window ? std::min(length, double(layer.attention.window)) : length;
    const double mean_keys = window - window * window / (2 * length);
    const Heads& heads = layer.attention.heads;
    const int64_t value_size =
        layer.attention.latent ? layer.attention.latent->head.value : heads.size;
    products += 3 * mean_keys * double(heads.query * (heads.size + value_size));
  }
  return 2 * products;  // A multiply and an add.
}

}  // namespace megalith
