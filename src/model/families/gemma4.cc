// Gemma 4. Its layers with no window have wider heads. In the small models each layer has an
// embedding of its own, and the last layers use the keys and values of earlier ones. A
// large one has routed experts beside each MLP.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kGemma4Defaults = R"({
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0, "eos_token_id": 1,
    "tie_word_embeddings": true, "vocab_size": 262144, "num_hidden_layers": 30,
    "max_position_embeddings": 131072, "sliding_window": 512,
    "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
    "rope_parameters": {"full_attention": {"rope_type": "proportional",
    "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}})";

constexpr std::string_view kUnifiedDefaults = R"({
    "max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0})";

// Published configs give the heads of the layers with no window as global_head_dim and the like.
// transformers saves them in per_layer_config.
void read_heads(ConfigReader& keys, ModelSpec& spec) {
  const std::string key = "per_layer_config";
  const bool is_listed = keys.use(key).json().contains(key),
             k_is_v = keys.flag("attention_k_eq_v", false);
  const int64_t size = keys.size("global_head_dim", 512),
                kv = keys.size("num_global_key_value_heads", spec.heads().kv);
  for (LayerSpec& layer : spec.blocks) {
    AttentionSpec& attention = layer.attention;
    if (attention.window > 0) continue;
    attention.values_from_keys = k_is_v;
    if (!is_listed)
      attention.heads = {attention.heads.query, k_is_v ? kv : attention.heads.kv, size};
  }
  if (!keys.holds(key)) return;
  const JsonObject layers = keys.use(key).object(key);
  for (const auto& entry : layers.json().items()) {
    const JsonObject changes = layers.object(entry.key());
    const int64_t layer = parse_integer(entry.key()).value_or(-1);
    const size_t known =
        entry.value().count("head_dim") + entry.value().count("num_key_value_heads");
    if (layer < 0 || layer >= spec.layers() || known < entry.value().size())
      return keys.unsupported(key, "it may give a layer's head_dim and num_key_value_heads");
    Heads& heads = spec.blocks[layer].attention.heads;
    heads = {heads.query, changes.get("num_key_value_heads", heads.kv),
             changes.get("head_dim", heads.size)};
  }
}

// Each of the last layers uses the last layer of its own type that has keys and values.
void read_shared_layers(ConfigReader& keys, ModelSpec& spec) {
  const std::string key = "num_kv_shared_layers";
  const int64_t first = spec.layers() - std::clamp<int64_t>(keys.size(key, 0), 0, spec.layers());
  const bool doubles = keys.flag("use_double_wide_mlp", false);
  std::map<int64_t, int64_t> source_by_window;
  for (int64_t index = 0; index < first; ++index)
    source_by_window[spec.blocks[index].attention.window] = index;
  for (LayerSpec& layer : std::span(spec.blocks).subspan(first)) {
    const auto source = source_by_window.find(layer.attention.window);
    if (source == source_by_window.end() ||
        spec.blocks[source->second].attention.heads != layer.attention.heads)
      return keys.unsupported(key, "each of those layers needs an earlier one like it");
    layer.attention.kv_source = source->second;
    if (doubles) layer.mlp.hidden_size = 2 * std::clamp<int64_t>(layer.mlp.hidden_size, 0, 1 << 24);
  }
}

void read_gemma4(ConfigReader& keys, ModelConfig& config) {
  read_gemma_layers(keys, config, /*unit_offset=*/false);
  ModelSpec& spec = config.spec;
  read_windows(
      keys, [](int64_t layer) { return layer % 6 != 5; }, spec);
  spec.blocks.back().attention.window = 0;  // Whatever layer_types says.
  read_heads(keys, spec);
  read_rotary_by_layer_type(keys, 1e6, 1e4, spec);
  for (LayerSpec& layer : spec.blocks) {
    layer.has_scalar = layer.attention.qk_norm = layer.attention.value_norm = true;
    layer.attention.set_scale(1);
  }
  read_shared_layers(keys, spec);
  if (keys.flag("enable_moe_block", false)) {
    const ExpertsSpec experts{.count = keys.size("num_experts"),
                              .top_k = keys.size("top_k_experts"),
                              .hidden_size = keys.size("moe_intermediate_size"),
                              .has_own_norms = true};
    if (keys.size("intermediate_size") < 1) keys.unsupported("intermediate_size", "use 1 or more");
    for (LayerSpec& layer : spec.blocks) layer.experts = experts;
  }
  spec.per_layer_size = keys.size("hidden_size_per_layer_input", 0);
  if (keys.size("vocab_size_per_layer_input", spec.vocab) != spec.vocab && spec.per_layer_size > 0)
    keys.unsupported("vocab_size_per_layer_input", "it must equal vocab_size");
}

}  // namespace

Family gemma4_family() {
  return {.model_type = "gemma4_text",
          .architecture = "Gemma4ForCausalLM",
          .defaults = kGemma4Defaults,
          .read = read_gemma4,
          .names = gemma_tensor_names().with(
              {{"per_layer.tokens", "model.embed_tokens_per_layer"},
               {"per_layer.projection", "model.per_layer_model_projection"},
               {"per_layer.input_norm", "model.per_layer_projection_norm"},
               {"per_layer.gate", "per_layer_input_gate"},
               {"per_layer.out", "per_layer_projection"},
               {"per_layer.norm", "post_per_layer_input_norm"},
               {"mlp.post_norm", "post_feedforward_layernorm_1"},
               {"experts", "experts"},
               {"experts.norm", "pre_feedforward_layernorm_2"},
               {"experts.post_norm", "post_feedforward_layernorm_2"},
               {"experts.router", "router.proj"},
               {"experts.router_norm.weight", "router.scale"},
               {"experts.factors", "router.per_expert_scale"},
               {"experts.up.weight", "experts.gate_up_proj", Arrangement::kAllExperts},
               {"experts.down.weight", "experts.down_proj", Arrangement::kAllExperts},
               {"scalar", "layer_scalar"}}),
          .towers = {{"gemma4"},
                     {"gemma4_text", "", "{}", "model."},
                     {"gemma4_unified", "", kUnifiedDefaults},
                     {"gemma4_unified_text", "", kUnifiedDefaults, "model."}}};
}

}  // namespace megalith
