#include "checkpoint/gguf/architecture.h"

#include <algorithm>
#include <functional>

#include "base/log.h"

namespace megalith {
namespace {

const GgufArchitecture& find_architecture(const std::string& family) {
  using enum ActivationKind;
  using enum GgufArchitecture::Trait;
  constexpr unsigned kLikeLlama = kPairsNeighbours | kHasBiases | kHasRopeDivisors;
  constexpr unsigned kLikeGpt = kFusesQkv | kHasBiases | kHasSquareAttention;
  static constexpr GgufArchitecture kAll[] = {
      {"deepseek_v3", "deepseek2", kSwiglu, 0},
      {"gemma2", "gemma2", kGeglu, kHasWindows},
      {"gemma3_text", "gemma3", kGeglu, kHasWindows},
      {"gemma4_text", "gemma4", kGeglu, kHasWindows | kHasRopeDivisors},
      {"gpt2", "gpt2", kGeluTanh, kLikeGpt},
      {"gpt_neox", "gptneox", kGeluTanh, kLikeGpt | kNeedsHead},
      {"gpt_oss", "gpt-oss", kSwiglu, kHasBiases | kHasWindows | kNeedsHead},
      {"granite", "granite", kSwiglu, kLikeLlama},
      {"granitemoe", "granitemoe", kSwiglu, kLikeLlama},
      {"llama", "llama", kSwiglu, kLikeLlama},
      {"ministral3", "mistral3", kSwiglu, kLikeLlama},
      {"mistral", "llama", kSwiglu, kLikeLlama},
      {"mixtral", "llama", kSwiglu, kLikeLlama},
      {"olmo2", "olmo2", kSwiglu, kNeedsHead | kHasSquareAttention},
      {"olmo3", "olmo2", kSwiglu, kNeedsHead | kHasSquareAttention | kHasWindows},
      {"phi3", "phi3", kSwiglu, kFusesQkv | kFusesUp | kHasSquareAttention},
      {"qwen2", "qwen2", kSwiglu, kHasSquareAttention},
      {"qwen3", "qwen3", kSwiglu, 0},
      {"qwen3_moe", "qwen3moe", kSwiglu, 0},
      {"qwen3_5_moe_text", "qwen35moe", kSwiglu, 0},
      {"qwen3_5_text", "qwen35", kSwiglu, 0},
      {"smollm3", "smollm3", kSwiglu, kPairsNeighbours}};
  const auto* found = std::ranges::find(kAll, family, &GgufArchitecture::family);
  if (found == std::end(kAll))
    refuse("llama.cpp has no architecture for this model; run it with `megalith serve`");
  return *found;
}

class GgufKeys {
 public:
  GgufKeys(const ModelConfig& config, GgufHeader& header)
      : spec_(config.spec),
        header_(header),
        model_{find_architecture(config.family), spec_.max_positions},
        name_(model_.architecture.name),
        full_(attention_where([](const AttentionSpec& each) { return each.window == 0; })),
        sliding_(attention_where([](const AttentionSpec& each) { return each.window > 0; })) {}

  GgufModel write() {
    header_.set("general.architecture", name_);
    check_layers();
    write_sizes();
    write_windows();
    if (spec_.positions() == Positions::kRotary) write_rope();
    write_factors();
    if (name_ == "gptneox")
      header_.set("gptneox.use_parallel_residual", spec_.blocks[0].parallel_residual);
    if (name_ == "gemma4") write_gemma4();
    if (full_.latent) write_latent_attention();
    if (name_.starts_with("qwen35")) write_delta_nets();
    if (name_.ends_with("moe") || full_.latent || spec_.first_experts()) write_experts();
    count("context_length", model_.context);
    return model_;
  }

 private:
  using enum GgufArchitecture::Trait;

  bool has(GgufArchitecture::Trait trait) const { return model_.architecture.has(trait); }
  void count(const std::string& key, int64_t value) {
    header_.set(name_ + "." + key, uint32_t(value));
  }
  void real(const std::string& key, double value) { header_.set(name_ + "." + key, float(value)); }
  void require(bool holds, std::string_view lack) const {
    if (!holds)
      refuse("llama.cpp's {} cannot have {}; run this model with `megalith serve`", name_, lack);
  }

  // That of the first such layer, or else of the last layer.
  const AttentionSpec& attention_where(bool (*test)(const AttentionSpec&)) const {
    const auto found = std::ranges::find_if(spec_.blocks, [&](const LayerSpec& layer) {
      return !layer.delta_net && test(layer.attention);
    });
    return (found == spec_.blocks.end() ? spec_.blocks.back() : *found).attention;
  }

  // One number, or a list if the layers differ.
  void count_by_layer(const std::string& key, const std::function<int64_t(const LayerSpec&)>& of) {
    std::vector<int32_t> values(spec_.blocks.size());
    std::ranges::transform(spec_.blocks, values.begin(), of);
    if (std::ranges::count(values, values[0]) == spec_.layers()) return count(key, values[0]);
    header_.set_list(name_ + "." + key, values);
  }

  // The n for which exactly each nth layer is unlike the others, if there is one.
  std::optional<int64_t> period_of(bool (*is_unlike)(const LayerSpec&)) const {
    const int64_t period = std::ranges::find_if(spec_.blocks, is_unlike) - spec_.blocks.begin() + 1;
    for (int64_t layer = 0; layer < spec_.layers(); ++layer) {
      if (is_unlike(spec_.blocks[layer]) != ((layer + 1) % period == 0)) return std::nullopt;
    }
    return period;
  }

  void check_layers() const {
    for (int64_t index = 0; const LayerSpec& layer : spec_.blocks) {
      const AttentionSpec& attention = layer.attention;
      // Its GELU is always the tanh form, which is within 0.001 of the exact one.
      const ActivationKind activation = layer.mlp.activation == ActivationKind::kGeluErf
                                            ? ActivationKind::kGeluTanh
                                            : layer.mlp.activation;
      require(activation == model_.architecture.activation, "this activation function");
      require(has(kHasBiases) || !(attention.out_bias || layer.mlp.bias),
              "biases on the attention's output or the MLP");
      require(!name_.starts_with("gpt") ||
                  (attention.qkv_bias && attention.out_bias && (layer.mlp.bias || layer.experts)),
              "linear layers without biases");
      require(!has(kHasSquareAttention) || attention.heads.query_width() == spec_.hidden_size,
              "heads of this size");
      require(name_ != "smollm3" || attention.rotary.has_value() == (++index % 4 != 0),
              "any but every fourth layer without RoPE");
    }
    require(name_ != "gemma2" || spec_.tied_head, "a head that is not tied");
  }

  void write_sizes() {
    count("block_count", spec_.layers());
    count("embedding_length", spec_.hidden_size);
    count_by_layer("feed_forward_length", [&](const LayerSpec& layer) {
      if (full_.latent) return spec_.blocks[0].mlp.hidden_size;
      return layer.experts && !layer.experts->has_own_norms ? layer.experts->hidden_size
                                                            : layer.mlp.hidden_size;
    });
    count("attention.head_count", full_.heads.query);
    // It caches the latent vector and the rotary key, as one head.
    const std::optional<LatentSpec>& latent = full_.latent;
    count_by_layer("attention.head_count_kv",
                   [&](const LayerSpec& layer) { return latent ? 1 : layer.attention.heads.kv; });
    count("attention.key_length",
          latent ? latent->kv_rank + latent->head.rotary : full_.heads.size);
    count("attention.value_length", latent ? latent->kv_rank : full_.heads.size);
    real(spec_.final_norm.kind == NormKind::kLayer ? "attention.layer_norm_epsilon"
                                                   : "attention.layer_norm_rms_epsilon",
         spec_.final_norm.epsilon);
  }

  void write_windows() {
    const int64_t window = spec_.widest_window();
    if (!has(kHasWindows)) {
      if (window == 0 || window >= model_.context) return;
      model_.context = window;
      return warn_of("setting-replaced",
                     "llama.cpp's {} has no sliding window, so the file's context is that window "
                     "of {} tokens; past it, llama.cpp will differ from this model",
                     name_, window);
    }
    require(window > 0 || name_ == "gemma3" || name_ == "olmo2", "only layers without a window");
    if (window == 0) return;
    count("attention.sliding_window", window);
    if (sliding_.rotary) real("rope.freq_base_swa", sliding_.rotary->base);
    if (name_ == "gemma4") return;
    const auto period =
        period_of([](const LayerSpec& layer) { return layer.attention.window == 0; });
    require(period.has_value(), "sliding windows in an irregular pattern");
    count("attention.sliding_window_pattern", period.value());
  }

  static bool is_scaled(const RotarySpec& rotary) {
    return rotary.factor != 1 || !rotary.divisors.empty();
  }

  static std::vector<float> as_floats(const std::vector<double>& divisors) {
    std::vector<float> floats(divisors.size());
    std::ranges::transform(divisors, floats.begin(),
                           [](double x) { return float(std::min(x, 1e30)); });
    return floats;
  }

  void write_rope() {
    const RotarySpec rotary = full_.rotary.value_or(spec_.first_rotary().value());
    count("rope.dimension_count", rotary.channels);
    real("rope.freq_base", rotary.base);
    if (has(kHasWindows) && sliding_.window > 0 && name_ != "gemma2" && name_ != "gpt-oss") {
      require(!is_scaled(sliding_.rotary.value()), "RoPE scaling in the layers with a window");
      require(name_ != "olmo2" || sliding_.rotary->base == rotary.base, "two RoPE bases");
    }
    const auto type = [&](const std::string& name) {
      header_.set(name_ + ".rope.scaling.type", name);
    };
    std::optional<int64_t> original;
    double magnitude = rotary.magnitude;
    if (rotary.short_positions > 0) {
      require(name_ == "phi3", "LongRoPE");
      original = rotary.short_positions;
      model_.rope_tensors = {{"rope_factors_long.weight", as_floats(rotary.divisors)},
                             {"rope_factors_short.weight", as_floats(rotary.short_divisors)}};
    } else if (rotary.yarn && (rotary.yarn->truncates || name_ == "gpt-oss") &&
               !name_.starts_with("gemma")) {
      if (!rotary.yarn->truncates) {
        warn_of("setting-replaced",
                "llama.cpp rounds the ends of YaRN's ramp, as it does for OpenAI's own gpt-oss, so "
                "its results differ slightly");
      }
      type("yarn");
      real("rope.scaling.factor", rotary.yarn->factor);
      original = rotary.yarn->original_positions;
      magnitude /= 1 + 0.1 * std::log(std::max(1.0, rotary.yarn->factor));  // It adds this itself.
    } else if (!rotary.divisors.empty() || rotary.original_positions > 0 || name_ == "gemma4") {
      require(has(kHasRopeDivisors), "this RoPE scaling");
      model_.rope_tensors["rope_freqs.weight"] = as_floats(frequency_divisors(rotary));
    } else if (rotary.factor != 1) {
      type("linear");
      real("rope.scaling.factor", rotary.factor);
    }
    if (const QueryScale& scale = full_.query_scale; scale.beta != 0) {
      require(original.value_or(scale.period) == scale.period, "two original context lengths");
      real("attention.temperature_scale", scale.beta);
      original = scale.period;
    }
    if (original) count("rope.scaling.original_context_length", *original);
    if (full_.latent) return;  // Its magnitude follows from its own key.
    if (std::abs(magnitude - 1) > 1e-9) real("rope.scaling.attn_factor", magnitude);
  }

  void write_factors() {
    const Heads& heads = full_.heads;
    const double scale = full_.query_scale.factor / std::sqrt(heads.size);
    if (name_.starts_with("granite")) {
      real("attention.scale", scale);
      real("embedding_scale", spec_.embedding_scale);
      real("residual_scale", spec_.blocks[0].branch_scale);
      real("logit_scale", 1 / spec_.logit_scale);
    }
    if (name_ == "gemma2") {
      require(full_.soft_cap > 0, "attention without a soft cap");
      real("attn_logit_softcapping", full_.soft_cap);
      require(spec_.logit_cap > 0, "logits without a soft cap");
    }
    if (name_.starts_with("gemma")) real("final_logit_softcapping", spec_.logit_cap);
    if (name_ == "gemma2" || name_ == "gemma3") {
      // It knows the 27B models by their depth, and gives those another scale.
      const bool is_27b = spec_.layers() == (name_ == "gemma2" ? 46 : 62);
      model_.query_factor =
          scale * std::sqrt(is_27b ? spec_.hidden_size / heads.query : heads.size);
    }
  }

  void write_gemma4() {
    const int64_t own = std::ranges::count_if(
        spec_.blocks, [](const LayerSpec& layer) { return !layer.attention.kv_source; });
    std::vector<bool> slides;
    for (const LayerSpec& layer : spec_.blocks) {
      const AttentionSpec& attention = layer.attention;
      slides.push_back(attention.window > 0);
      require(attention.heads.size == (slides.back() ? sliding_ : full_).heads.size,
              "heads of three sizes");
      require(!attention.kv_source || attention.kv_source == own - (slides.back() ? 2 : 1),
              "keys and values shared in this pattern");
    }
    require(own >= 2, "one layer with its own keys and values");
    header_.set_list("gemma4.attention.sliding_window_pattern", slides);
    count("attention.shared_kv_layers", spec_.layers() - own);
    count("embedding_length_per_layer_input", spec_.per_layer_size);
    for (const char* key :
         {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
      count(key, sliding_.heads.size);
  }

  void write_latent_attention() {
    const LatentSpec& latent = full_.latent.value();
    const RotarySpec& rotary = full_.rotary.value();
    require(latent.head.pairs_are_adjacent, "rope_interleave off");
    require(std::abs(rotary.magnitude - 1) < 1e-9 && (rotary.yarn || !is_scaled(rotary)),
            "an mscale that is not its mscale_all_dim");
    if (rotary.yarn && rotary.yarn->factor > 1)
      real("rope.scaling.yarn_log_multiplier",
           (std::sqrt(latent.query_factor) - 1) / std::log(rotary.yarn->factor));
    count("attention.q_lora_rank", latent.query_rank);
    count("attention.kv_lora_rank", latent.kv_rank);
    count("attention.key_length_mla", latent.head.size());
    count("attention.value_length_mla", latent.head.value);
  }

  void write_experts() {
    const LayerSpec& last = spec_.blocks.back();
    require(last.experts.has_value(), "layers without experts");
    const ExpertsSpec& experts = last.experts.value();
    const int64_t dense =
        std::ranges::count_if(spec_.blocks, [](const LayerSpec& layer) { return !layer.experts; });
    count("expert_count", experts.count);
    count("expert_used_count", experts.top_k);
    count("expert_feed_forward_length", experts.hidden_size);
    require(!experts.clamp || experts.clamp == ClampedSwiglu{7, 1.702F},
            "another swiglu_limit than 7");
    if (name_ != "deepseek2") {
      require(dense == 0, "layers without experts");
      require(experts.scoring.normalises, "a router without norm_topk_prob");
      if (last.has_mlp() && !experts.has_own_norms)
        count("expert_shared_feed_forward_length", last.mlp.hidden_size);
      return;
    }
    constexpr int kSigmoid = 2;
    require(last.has_mlp(), "experts without a shared one");
    count("leading_dense_block_count", dense);
    count("expert_shared_count", last.mlp.hidden_size / experts.hidden_size);
    count("expert_gating_func", kSigmoid);
    count("expert_group_count", experts.scoring.groups);
    count("expert_group_used_count", experts.scoring.top_groups);
    real("expert_weights_scale", experts.scoring.factor);
    header_.set(name_ + ".expert_weights_norm", experts.scoring.normalises);
  }

  void write_delta_nets() {
    const auto period = period_of([](const LayerSpec& layer) { return !layer.delta_net; });
    require(period > 1, "full attention in this pattern");
    const DeltaNetSpec& net = spec_.blocks[0].delta_net.value();
    require(net.key_size == net.value_size, "linear keys and values of different sizes");
    count("full_attention_interval", period.value());
    count("ssm.conv_kernel", net.taps);
    count("ssm.state_size", net.key_size);
    count("ssm.group_count", net.key_heads);
    count("ssm.time_step_rank", net.value_heads);
    count("ssm.inner_size", net.value_width());
    // The pairs of channels are dealt out to time, height and width, which agree on text.
    const auto pairs = int32_t(spec_.first_rotary().value().channels / 2);
    header_.set_list<int32_t>(name_ + ".rope.dimension_sections",
                              {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
  }

  const ModelSpec& spec_;
  GgufHeader& header_;
  GgufModel model_;
  std::string name_;
  const AttentionSpec &full_, &sliding_;
};

}  // namespace

GgufModel describe_for_gguf(const ModelConfig& config, GgufHeader& header) {
  return GgufKeys(config, header).write();
}

}  // namespace megalith
