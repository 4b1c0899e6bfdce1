// The shape of a transformer. A family such as Llama reads its config.json into these structs, and
// has no forward pass of its own.
#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backend/ops/settings.h"
#include "base/error.h"
#include "model/rotary.h"

namespace megalith {

enum class Positions { kLearned, kRotary, kNone };

// The token ids whose rows of the embedding and of the head are trained along with adapters, in the
// order in which those rows are stored.
struct TrainableTokens {
  std::vector<int32_t> embedding, head;  // A tied head shares the embedding's, so `head` is empty.
  // A trainable row starts as a copy of the base model's. For each id in this map, the head's row
  // starts instead as the mean of the rows of the listed ids.
  std::map<int32_t, std::vector<int32_t>> head_starts;

  explicit operator bool() const { return !embedding.empty() || !head.empty(); }
  bool operator==(const TrainableTokens&) const = default;
};

// The LoRA adapters of a model. When there are any, the base weights are frozen.
struct LoraSpec {
  int64_t rank = 0;
  double alpha = 0;
  bool use_rslora = false;  // Scale by alpha / sqrt(rank).
  double dropout = 0;
  // Where the adapters are: whole matrices such as "blocks.0.attention.qkv", or parts of fused
  // matrices such as "blocks.0.attention.query".
  std::set<std::string> sites;
  bool trains_vocabulary = false;  // The embedding and the head are trained too, in full.
  TrainableTokens tokens;          // Or only these rows of them are trained.

  explicit operator bool() const { return rank > 0; }
  double scale() const { return alpha / (use_rslora ? std::sqrt(rank) : double(rank)); }
  bool operator==(const LoraSpec&) const = default;
};

// The frozen weights of a model's linear layers, other than its head, are quantised to 4 bits.
struct FourBitSpec {
  FourBitFormat format;
  // The matrices that the model's files hold in more bits, wholly or in part: "blocks.0.mlp.up".
  std::set<std::string> skipped;

  bool operator==(const FourBitSpec&) const = default;
};

struct NormSpec {
  NormKind kind = NormKind::kLayer;  // LayerNorm has a bias and RMSNorm none.
  double epsilon = 1e-5;
  bool unit_offset = false;  // The gain is 1 + the weight, which starts at 0.

  bool operator==(const NormSpec&) const = default;
};

// Multi-head latent attention, whose keys and values come from a vector of low rank.
struct LatentSpec {
  int64_t query_rank = 0;  // If it is not 0, so do the queries.
  int64_t kv_rank = 0;
  LatentHead head;
  double query_factor = 1;  // On top of the usual 1 / sqrt(head size).

  bool operator==(const LatentSpec&) const = default;
};

struct AttentionSpec {
  Heads heads;
  std::optional<RotarySpec> rotary;
  int64_t window = 0;  // The most keys that a token sees, itself included. 0: no limit.
  bool qkv_bias = false, out_bias = false;
  bool qk_norm = false;  // RMSNorm on each query and key head, like the layer's other norms.
  bool norms_span_heads = false;  // That norm takes all query heads as one, and all key heads.
  bool value_norm = false;        // RMSNorm with no gain on each value head.
  // On top of the usual 1 / sqrt(head size). It needs rotary positions on whole heads.
  QueryScale query_scale;
  double soft_cap = 0;  // If not 0, a score becomes cap · tanh(score / cap).
  // Each query head is followed by a gate of its size, whose sigmoid multiplies the head's output.
  bool gated = false;
  bool values_from_keys = false;     // The values are the keys, before their norm and rotation.
  std::optional<int64_t> kv_source;  // An earlier layer, whose keys and values this one uses.
  bool has_sinks = false;  // Each head has a trained score that only adds to its softmax's sum.
  // With it, every head has its own key, and `qkv_bias` is that of the projections to low rank.
  std::optional<LatentSpec> latent;

  // Replaces the 1 / sqrt(head size) that multiplies the scores.
  void set_scale(double scale) { query_scale.factor = scale / std::pow(heads.size, -0.5); }
  bool operator==(const AttentionSpec&) const = default;
};

// Gated DeltaNet, a linear attention that keeps a state of fixed size in place of keys and values.
struct DeltaNetSpec {
  int64_t key_heads = 0, value_heads = 0;  // There are as many query heads as key heads.
  int64_t key_size = 0, value_size = 0;
  int64_t taps = 0;  // Of the convolution over its queries, keys and values.

  int64_t key_width() const { return key_heads * key_size; }
  int64_t value_width() const { return value_heads * value_size; }
  int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  bool operator==(const DeltaNetSpec&) const = default;
};

struct MlpSpec {
  int64_t hidden_size = 0;  // The intermediate size; of one branch, if the activation is gated.
  ActivationKind activation = ActivationKind::kGeluTanh;
  bool bias = false;

  bool gated() const { return is_gated(activation); }
  int64_t up_size() const { return (gated() ? 2 : 1) * hidden_size; }
  bool operator==(const MlpSpec&) const = default;
};

// A dropless mixture of experts. Each is an MLP with its layer's activation.
struct ExpertsSpec {
  int64_t count = 0, top_k = 0;
  int64_t hidden_size = 0;  // Of one expert, as in MlpSpec.
  Scoring scoring;
  bool gates_shared = false;  // A sigmoid of the input multiplies the shared expert's output.
  bool bias = false;          // In the router and in the experts.
  // Megatron's expert bias, which sways the choice towards idle experts and has no gradient.
  bool has_choice_bias = false;
  ClampedSwiglu clamp;
  // As in Gemma 4: the router and the experts have their own norms on the stream, the experts and
  // the shared one each have a norm on their output, and each expert has a trained factor.
  bool has_own_norms = false;

  bool operator==(const ExpertsSpec&) const = default;
};

// One transformer block. The layers of a model may differ in anything.
struct LayerSpec {
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;
  bool parallel_residual = false;  // x + attention(x) + mlp(x)
  // Whether attention and the MLP each have a norm on their input, and one on their output.
  bool pre_norms = true, post_norms = false;
  double branch_scale = 1;  // Multiplies their outputs, before those join the residual stream.
  bool has_scalar = false;  // A stored number, never trained, multiplies the block's output.
  std::optional<DeltaNetSpec> delta_net;  // Takes the place of attention.
  // With these, `mlp` is the shared expert, and there is none if its hidden size is 0.
  std::optional<ExpertsSpec> experts;

  bool has_mlp() const { return !experts || mlp.hidden_size != 0; }
  int64_t parameters_of_an_expert(int64_t width) const {
    return experts ? (mlp.gated() ? 3 : 2) * width * experts->hidden_size : 0;
  }
  bool operator==(const LayerSpec&) const = default;
};

struct ModelSpec {
  int64_t vocab = 0;
  int64_t hidden_size = 0;
  int64_t max_positions = 0;
  bool learned_positions = false;  // A table that is added to the embedding.
  std::vector<LayerSpec> blocks;
  NormSpec final_norm;
  bool tied_head = true;
  // PyTorch's padding_idx: looking this token up sends no gradient to its embedding.
  std::optional<int64_t> padding_token;
  double embedding_scale = 1, logit_scale = 1;
  double logit_cap = 0;  // If not 0, a logit becomes cap · tanh(logit / cap).
  // If not 0, a second embedding gives each layer an input of this size, as in Gemma 4.
  int64_t per_layer_size = 0;
  LoraSpec lora;
  std::optional<FourBitSpec> four_bit;

  // Gives the model `count` copies of `layer`, and a final norm like that layer's. If that is too
  // many layers, the error names `origin`.
  void set_layers(int64_t count, const LayerSpec& layer, std::string_view origin);

  int64_t layers() const { return std::ssize(blocks); }
  const Heads& heads() const { return blocks.at(0).attention.heads; }  // The first layer's.
  std::optional<RotarySpec> first_rotary() const;  // That of the first layer that has one.
  Positions positions() const;                     // kRotary if any layer is.
  int64_t widest_window() const;                   // 0 if no layer has one.
  int64_t count_delta_nets() const;
  std::optional<ExpertsSpec> first_experts() const;  // Those of the first layer that has any.
  int64_t idle_parameters() const;                   // Of the experts that a token does not choose.
  ModelSpec base() const;                            // Without adapters, and not quantised.
  bool operator==(const ModelSpec&) const = default;
};

struct DropoutProbabilities {
  double embedding = 0, hidden = 0, attention = 0;
};

// Refuses sizes that cannot work. `origin` says where they came from.
void validate(const ModelSpec& spec, std::string_view origin);

// "12 layers, width 768, …", for the log.
std::string describe(const ModelSpec& spec);

// The FLOPs of a training step for one token: the matmuls with weights, and attention counted at
// half because it is causal. Recomputation and adapters are not counted.
double training_flops_per_token(const ModelSpec& spec, int64_t sequence_length);

}  // namespace megalith
