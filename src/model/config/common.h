// Helpers for the config.json keys that several model families read and write in the same way.
#pragma once

#include <functional>

#include "model/config/family.h"
#include "model/config/rope.h"

namespace megalith {

// A model with Llama's keys: RMSNorm, SwiGLU, and no biases, windows or positions. A family then
// changes `config.spec.blocks` as it needs.
void read_llama_layers(ConfigReader& keys, ModelConfig& config,
                       ActivationKind activation = ActivationKind::kSwiglu);
void read_whole_head_rotary(ConfigReader& keys, ModelSpec& spec);  // The same in every layer.
void read_llama_like(ConfigReader& keys, ModelConfig& config);     // Both of those.
Json write_llama_like(const ModelSpec& spec, const DropoutProbabilities& dropout);
void read_attention_bias(ConfigReader& keys, ModelSpec& spec);  // For Q, K, V and the output.
void read_mlp_bias(ConfigReader& keys, ModelSpec& spec);
TensorNames llama_tensor_names();

// Reads vocab_size, hidden_size, max_position_embeddings and tie_word_embeddings into `spec`.
// Returns a layer with intermediate_size, and with num_attention_heads query heads and KV heads.
LayerSpec read_sizes(ConfigReader& keys, ModelSpec& spec);
// Writes the keys of read_sizes(), and num_hidden_layers, hidden_act, attention_dropout and
// rope_scaling.
Json write_sizes(const ModelSpec& spec, const DropoutProbabilities& dropout);

// Returns hidden_size / heads. If that leaves a remainder, the error names `key`.
int64_t even_head_size(ConfigReader& keys, const std::string& key, int64_t hidden_size,
                       int64_t heads);
ActivationKind read_gelu(ConfigReader& keys, const std::string& key, const std::string& fallback);
const char* activation_name(ActivationKind kind);

// Returns whether each layer's entry in layer_types is `special` and not full_attention. Without
// that key, `is_special` chooses them by number.
std::vector<bool> read_layer_types(ConfigReader& keys, const std::string& special, int64_t layers,
                                   const std::function<bool(int64_t layer)>& is_special);
// Chooses all layers but the last of every `key` layers.
std::function<bool(int64_t layer)> all_but_every(ConfigReader& keys, const std::string& key,
                                                 int64_t fallback);

int64_t read_window(ConfigReader& keys);  // sliding_window, or 0 if it is null.
// Gives sliding_window to the layers that layer_types names. Without that key, `is_windowed`
// chooses them by number.
void read_windows(ConfigReader& keys, const std::function<bool(int64_t layer)>& is_windowed,
                  ModelSpec& spec);
void write_windows(const ModelSpec& spec, bool with_layer_types, Json& json);

// Reads use_sliding_window, together with max_window_layers or layer_types.
void read_qwen_windows(ConfigReader& keys, ModelSpec& spec);
void write_qwen_windows(const ModelSpec& spec, Json& json);

// What all versions of Gemma share: GeGLU, a scaled embedding, norms before and after each branch,
// and a soft cap on the logits. The layers have no windows or positions yet.
void read_gemma_layers(ConfigReader& keys, ModelConfig& config, bool unit_offset);
TensorNames gemma_tensor_names();

// Gives a layer these experts in place of its MLP, or beside a shared expert of that hidden size.
void use_experts(LayerSpec& layer, const ExpertsSpec& experts, int64_t shared_size = 0);
// Reads their number, under either of its names, and how many a token chooses.
ExpertsSpec read_experts(ConfigReader& keys, int64_t usual_count, int64_t usual_top_k);
// Whether mlp_only_layers lists each layer. The writer also gives those layers' intermediate_size.
std::vector<bool> read_dense_layers(ConfigReader& keys, int64_t layers);
void write_dense_layers(const ModelSpec& spec, Json& json);
std::vector<NameRule> qwen_expert_names();

// The dense families on which others build.
Family granite_family();
Family qwen3_5_family();

// What OLMo 2 and 3 share: norms only after each branch, and on all query and key heads as one.
void use_olmo_norms(ModelSpec& spec);
TensorNames olmo_tensor_names();

}  // namespace megalith
