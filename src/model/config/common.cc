#include "model/config/common.h"

namespace megalith {
namespace {

// A negative id counts from the end, as in PyTorch; early Llama conversions have -1.
std::optional<int64_t> read_padding_token(ConfigReader& keys, int64_t vocab) {
  const std::string key = "pad_token_id";
  if (!keys.holds(key)) return std::nullopt;
  const int64_t id = keys.size(key);
  if (id < vocab && id >= -std::max<int64_t>(vocab, 0)) return id < 0 ? id + vocab : id;
  keys.unsupported(key, "use an id inside the vocabulary, or null");
  return std::nullopt;
}

void require_activation(ConfigReader& keys, ActivationKind kind) {
  if (kind == ActivationKind::kGeglu) {
    if (read_gelu(keys, "hidden_activation", "gelu_pytorch_tanh") != ActivationKind::kGeluTanh)
      keys.unsupported("hidden_activation", "use a model with gelu_pytorch_tanh");
  } else if (const auto name = keys.word("hidden_act", "silu"); name != "silu" && name != "swish") {
    keys.unsupported("hidden_act", "use a model with silu");
  }
}

int64_t count_full_layers(const ModelSpec& spec) {
  return std::ranges::count(spec.blocks, 0,
                            [](const LayerSpec& layer) { return layer.attention.window; });
}

}  // namespace

void read_llama_layers(ConfigReader& keys, ModelConfig& config, ActivationKind activation) {
  ModelSpec& spec = config.spec;
  LayerSpec layer = read_sizes(keys, spec);
  Heads& heads = layer.attention.heads;
  heads.kv = keys.size("num_key_value_heads", heads.query);
  heads.size = keys.size("head_dim", 0);
  if (heads.size == 0)
    heads.size = even_head_size(keys, "num_attention_heads", spec.hidden_size, heads.query);
  layer.norm = {NormKind::kRms, keys.real("rms_norm_eps", 1e-6)};
  layer.mlp.activation = activation;
  require_activation(keys, activation);
  spec.set_layers(keys.size("num_hidden_layers"), layer, keys.origin());
  spec.padding_token = read_padding_token(keys, spec.vocab);
  config.dropout.attention = keys.probability("attention_dropout", 0);
}

void read_whole_head_rotary(ConfigReader& keys, ModelSpec& spec) {
  const RotarySpec rotary =
      read_rotary(keys, {keys.real("rope_theta", 10000), keys.real("partial_rotary_factor", 1)},
                  spec.heads().size, spec.max_positions);
  if (rotary.channels != spec.heads().size)
    keys.unsupported("partial_rotary_factor", "this family turns whole heads");
  for (LayerSpec& layer : spec.blocks) layer.attention.rotary = rotary;
}

void read_llama_like(ConfigReader& keys, ModelConfig& config) {
  read_llama_layers(keys, config);
  read_whole_head_rotary(keys, config.spec);
}

Json write_llama_like(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  Json json = write_sizes(spec, dropout);
  json.update({{"num_key_value_heads", spec.heads().kv}, {"head_dim", spec.heads().size}});
  if (const auto rotary = spec.first_rotary()) json["rope_theta"] = rotary->base;
  json["rms_norm_eps"] = spec.final_norm.epsilon;
  return json;
}

void read_attention_bias(ConfigReader& keys, ModelSpec& spec) {
  for (LayerSpec& layer : spec.blocks)
    layer.attention.qkv_bias = layer.attention.out_bias = keys.flag("attention_bias", false);
}

void read_mlp_bias(ConfigReader& keys, ModelSpec& spec) {
  for (LayerSpec& layer : spec.blocks) layer.mlp.bias = keys.flag("mlp_bias", false);
}

TensorNames llama_tensor_names() {
  return {"model.layers.",
          {{"tokens", "model.embed_tokens"},
           {"norm1", "input_layernorm"},
           {"attention.query", "self_attn.q_proj"},
           {"attention.key", "self_attn.k_proj"},
           {"attention.value", "self_attn.v_proj"},
           {"attention.query_norm", "self_attn.q_norm"},
           {"attention.key_norm", "self_attn.k_norm"},
           {"attention.out", "self_attn.o_proj"},
           {"norm2", "post_attention_layernorm"},
           {"mlp.gate", "mlp.gate_proj"},
           {"mlp.value", "mlp.up_proj"},
           {"mlp.down", "mlp.down_proj"},
           {"final_norm", "model.norm"},
           {"head", "lm_head"}}};
}

LayerSpec read_sizes(ConfigReader& keys, ModelSpec& spec) {
  spec.vocab = keys.size("vocab_size");
  spec.hidden_size = keys.size("hidden_size");
  spec.max_positions = keys.size("max_position_embeddings", 2048);
  spec.tied_head = keys.flag("tie_word_embeddings", false);
  const int64_t heads = keys.size("num_attention_heads");
  return {.attention = {.heads = {heads, heads}},
          .mlp = {.hidden_size = keys.size("intermediate_size")}};
}

Json write_sizes(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  const MlpSpec& mlp = spec.blocks.at(0).mlp;
  return {{"hidden_size", spec.hidden_size},
          {"num_hidden_layers", spec.layers()},
          {"intermediate_size", mlp.hidden_size},
          {"max_position_embeddings", spec.max_positions},
          {"num_attention_heads", spec.heads().query},
          {"hidden_act", activation_name(mlp.activation)},
          {"attention_dropout", dropout.attention},
          {"rope_scaling", write_rope_scaling(spec.first_rotary().value_or(RotarySpec()))}};
}

int64_t even_head_size(ConfigReader& keys, const std::string& key, int64_t hidden_size,
                       int64_t heads) {
  if (heads > 0 && hidden_size % heads == 0) return hidden_size / heads;
  keys.unsupported(key, fmt::format("it must divide the hidden size, {}", hidden_size));
  return 0;
}

ActivationKind read_gelu(ConfigReader& keys, const std::string& key, const std::string& fallback) {
  const std::string name = keys.word(key, fallback);
  if (name == "gelu" || name == "gelu_python") return ActivationKind::kGeluErf;
  if (name != "gelu_new" && name != "gelu_fast" && name != "gelu_pytorch_tanh")
    keys.unsupported(key, "use a model with gelu or gelu_new");
  return ActivationKind::kGeluTanh;
}

const char* activation_name(ActivationKind kind) {
  return kind == ActivationKind::kSwiglu    ? "silu"
         : kind == ActivationKind::kGeluErf ? "gelu"
                                            : "gelu_new";
}

std::vector<bool> read_layer_types(ConfigReader& keys, const std::string& special, int64_t layers,
                                   const std::function<bool(int64_t layer)>& is_special) {
  const JsonObject& object = keys.use("layer_types");
  std::vector<bool> chosen;
  if (!object.has("layer_types")) {
    for (int64_t layer = 0; layer < layers; ++layer) chosen.push_back(is_special(layer));
    return chosen;
  }
  for (const Json& type : object.array("layer_types")) {
    if (type != special && type != "full_attention")
      keys.unsupported("layer_types", "the types are full_attention and " + special);
    chosen.push_back(type == special);
  }
  if (std::ssize(chosen) != layers) {
    refuse("{}: {} layers have an attention type, of {}; list them all", keys.origin(),
           chosen.size(), layers);
  }
  return chosen;
}

std::function<bool(int64_t layer)> all_but_every(ConfigReader& keys, const std::string& key,
                                                 int64_t fallback) {
  const int64_t period = keys.size(key, fallback);
  if (period < 1) keys.unsupported(key, "use 1 or more");
  return [period](int64_t layer) { return period > 0 && (layer + 1) % period != 0; };
}

int64_t read_window(ConfigReader& keys) {
  const int64_t window = keys.size("sliding_window", 0);
  if (window < 0) keys.unsupported("sliding_window", "use a positive window, or null");
  return window;
}

void read_windows(ConfigReader& keys, const std::function<bool(int64_t layer)>& is_windowed,
                  ModelSpec& spec) {
  keys.use("layer_types");
  const int64_t window = read_window(keys);
  if (window <= 0) return;
  const std::vector<bool> slides =
      read_layer_types(keys, "sliding_attention", spec.layers(), is_windowed);
  for (int64_t layer = 0; layer < spec.layers(); ++layer)
    spec.blocks[layer].attention.window = slides[layer] ? window : 0;
}

void write_windows(const ModelSpec& spec, bool with_layer_types, Json& json) {
  const int64_t window = spec.widest_window();
  json["sliding_window"] = window > 0 ? Json(window) : Json();
  if (!with_layer_types || window == 0 || count_full_layers(spec) == 0) return;
  for (const LayerSpec& layer : spec.blocks)
    json["layer_types"].push_back(layer.attention.window > 0 ? "sliding_attention"
                                                             : "full_attention");
}

void read_qwen_windows(ConfigReader& keys, ModelSpec& spec) {
  const int64_t first = keys.size("max_window_layers", 28);
  keys.use("layer_types");
  keys.use("sliding_window");
  if (keys.flag("use_sliding_window", false))
    read_windows(
        keys, [&](int64_t layer) { return layer >= first; }, spec);
}

void write_qwen_windows(const ModelSpec& spec, Json& json) {
  const bool are_the_last = std::ranges::is_sorted(
      spec.blocks, {}, [](const LayerSpec& layer) { return layer.attention.window; });
  write_windows(spec, /*with_layer_types=*/!are_the_last, json);
  json["use_sliding_window"] = spec.widest_window() > 0;
  json["max_window_layers"] = spec.widest_window() > 0 ? count_full_layers(spec) : 0;
}

void read_gemma_layers(ConfigReader& keys, ModelConfig& config, bool unit_offset) {
  read_llama_layers(keys, config, ActivationKind::kGeglu);
  ModelSpec& spec = config.spec;
  read_attention_bias(keys, spec);
  spec.embedding_scale = std::sqrt(spec.hidden_size);
  spec.logit_cap = keys.real("final_logit_softcapping", 0);
  spec.final_norm.unit_offset = unit_offset;
  for (LayerSpec& layer : spec.blocks) {
    layer.norm = spec.final_norm;
    layer.post_norms = true;
  }
  // "vision" makes only the tokens of an image see each other.
  const std::string key = "use_bidirectional_attention";
  if (keys.holds(key) && keys.use(key).at(key) != false && keys.use(key).at(key) != "vision")
    keys.unsupported(key, "use a causal model");
}

TensorNames gemma_tensor_names() {
  return llama_tensor_names().with({{"post_norm1", "post_attention_layernorm"},
                                    {"norm2", "pre_feedforward_layernorm"},
                                    {"post_norm2", "post_feedforward_layernorm"}});
}

void use_experts(LayerSpec& layer, const ExpertsSpec& experts, int64_t shared_size) {
  layer.experts = experts;
  layer.mlp.hidden_size = shared_size;
}

ExpertsSpec read_experts(ConfigReader& keys, int64_t usual_count, int64_t usual_top_k) {
  return {.count = keys.size("num_local_experts", keys.size("num_experts", usual_count)),
          .top_k = keys.size("num_experts_per_tok", usual_top_k)};
}

std::vector<bool> read_dense_layers(ConfigReader& keys, int64_t layers) {
  const std::string key = "mlp_only_layers";
  const Json listed = keys.holds(key) ? keys.use(key).array(key) : Json::array();
  std::vector<bool> is_dense(layers);
  for (const Json& layer : listed) {
    if (layer.is_number_unsigned() && layer < layers) is_dense[layer.get<size_t>()] = true;
  }
  return is_dense;
}

void write_dense_layers(const ModelSpec& spec, Json& json) {
  for (int64_t index = 0; index < spec.layers(); ++index) {
    if (spec.blocks[index].experts) continue;
    json["mlp_only_layers"].push_back(index);
    json["intermediate_size"] = spec.blocks[index].mlp.hidden_size;
  }
}

std::vector<NameRule> qwen_expert_names() {
  return {{"experts.router", "mlp.gate"},
          {"experts.gate", "mlp.experts.{}.gate_proj", Arrangement::kEachExpert},
          {"experts.value", "mlp.experts.{}.up_proj", Arrangement::kEachExpert},
          {"experts.down", "mlp.experts.{}.down_proj", Arrangement::kEachExpert}};
}

void use_olmo_norms(ModelSpec& spec) {
  for (LayerSpec& layer : spec.blocks) {
    layer.pre_norms = false;
    layer.post_norms = layer.attention.qk_norm = layer.attention.norms_span_heads = true;
  }
}

TensorNames olmo_tensor_names() {
  return llama_tensor_names().with(
      {{"post_norm1", "post_attention_layernorm"}, {"post_norm2", "post_feedforward_layernorm"}});
}

}  // namespace megalith
