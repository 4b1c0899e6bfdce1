#include "checkpoint/megatron/names.h"

#include "base/strings.h"

namespace megalith {
namespace {

// "weight" or "bias" follows each. Of several spellings, the first is the one that we write.
struct Spelling {
  std::string_view ours, theirs;
};

constexpr Spelling kOuter[] = {
    {"tokens.", "embedding.word_embeddings."},
    {"positions.", "embedding.position_embeddings."},
    {"final_norm.", "final_layernorm."},
    {"final_norm.", "final_norm."},
    {"final_norm.", "norm."},
    {"head.", "output_layer."},
    {"head.", "word_embeddings_for_head."},
    {"head.", "word_embeddings."},
    {"head.", "final_linear."},
    {"head.", "lm_head."},
};

constexpr Spelling kInLayer[] = {
    {"norm1.", "self_attention.linear_qkv.layer_norm_"},
    {"norm1.", "input_layernorm."},
    {"norm1.", "input_norm."},
    {"attention.qkv.", "self_attention.linear_qkv."},
    {"attention.qkv.", "self_attention.query_key_value."},
    {"attention.qkv.", "attention.query_key_value."},
    {"attention.query_norm.", "self_attention.q_layernorm."},
    {"attention.key_norm.", "self_attention.k_layernorm."},
    {"attention.query_norm.", "self_attention.linear_q_up_proj.layer_norm_"},
    {"attention.query.", "self_attention.linear_q_proj."},
    {"attention.query_down.", "self_attention.linear_q_down_proj."},
    {"attention.query_up.", "self_attention.linear_q_up_proj."},
    {"attention.kv_down.", "self_attention.linear_kv_down_proj."},
    {"attention.kv_norm.", "self_attention.linear_kv_up_proj.layer_norm_"},
    {"attention.kv_norm.", "self_attention.kv_layernorm."},
    {"attention.kv_up.", "self_attention.linear_kv_up_proj."},
    {"attention.out.", "self_attention.linear_proj."},
    {"attention.out.", "self_attention.dense."},
    {"attention.out.", "attention.dense."},
    {"norm2.", "mlp.linear_fc1.layer_norm_"},
    {"norm2.", "pre_mlp_layernorm."},
    {"norm2.", "post_attention_layernorm."},
    {"norm2.", "post_attention_norm."},
    {"mlp.up.", "mlp.linear_fc1."},
    {"mlp.up.", "mlp.dense_h_to_4h."},
    {"mlp.up.", "mlp.linear1."},
    {"mlp.up.", "mlp.w3."},
    {"mlp.gate.", "mlp.w1."},
    {"mlp.down.", "mlp.linear_fc2."},
    {"mlp.down.", "mlp.dense_4h_to_h."},
    {"mlp.down.", "mlp.linear2."},
    {"mlp.down.", "mlp.w2."},
    {"mlp.up.", "mlp.shared_experts.linear_fc1."},
    {"mlp.down.", "mlp.shared_experts.linear_fc2."},
    {"shared_gate.", "mlp.shared_experts.gate_"},
    {"experts.router.", "mlp.router."},
    {"experts.choice_", "mlp.router.expert_"},
    {"experts.up.", "mlp.experts.linear_fc1."},
    {"experts.down.", "mlp.experts.linear_fc2."},
};

// What we write instead, in a layer with latent attention and in one with experts.
constexpr Spelling kInLatentLayer[] = {
    {"norm1.", "input_layernorm."},
    {"attention.query_norm.", "self_attention.linear_q_up_proj.layer_norm_"}};
constexpr Spelling kInExpertLayer[] = {{"norm2.", "pre_mlp_layernorm."},
                                       {"mlp.up.", "mlp.shared_experts.linear_fc1."},
                                       {"mlp.down.", "mlp.shared_experts.linear_fc2."}};

constexpr Spelling kEndings[] = {{"weight", "weight"}, {"bias", "bias"}, {"weight", "scale"}};

bool consume(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

// Takes "WORD.N." off the front of a name.
std::optional<int64_t> consume_layer(std::string_view& name, std::string_view word) {
  if (!consume(name, word)) return std::nullopt;
  const std::string_view digits = name.substr(0, name.find('.'));
  const auto layer = parse_integer(digits);
  if (!layer || *layer < 0 || *layer > 1 << 16) return std::nullopt;
  name.remove_prefix(std::min(name.size(), digits.size() + 1));
  return layer;
}

std::span<const Spelling> spellings(bool in_layer) {
  return in_layer ? std::span<const Spelling>(kInLayer) : kOuter;
}

}  // namespace

std::string LayerName::str() const {
  return (layer ? fmt::format("blocks.{}.{}", *layer, rest) : rest) +
         (expert ? std::to_string(*expert) : "");
}

std::optional<LayerName> from_megatron_name(std::string_view theirs) {
  for (const char* wrapper :
       {"module.", "module.", "language_model.", "encoder.", "transformer.", "decoder."}) {
    consume(theirs, wrapper);
  }
  const auto layer = consume_layer(theirs, "layers.");
  // An expert's number is a module of its own, or follows the name of a grouped matmul's weight.
  std::string grouped;
  std::optional<int64_t> expert;
  if (std::string_view rest = theirs;
      (expert = consume_layer(rest, "mlp.experts.local_experts."))) {
    theirs = grouped = fmt::format("mlp.experts.{}", rest);
  } else if (theirs.starts_with("mlp.experts.")) {
    const size_t digits = theirs.find_last_not_of("0123456789") + 1;
    expert = parse_integer(theirs.substr(digits));
    if (!expert || *expert > 1 << 16) return std::nullopt;
    theirs = theirs.substr(0, digits);
  }
  for (const Spelling& module : spellings(layer.has_value())) {
    if (!theirs.starts_with(module.theirs)) continue;
    for (const Spelling& ending : kEndings) {
      if (theirs.substr(module.theirs.size()) != ending.theirs) continue;
      return LayerName{layer, fmt::format("{}{}", module.ours, ending.ours), expert};
    }
  }
  return std::nullopt;
}

std::string to_megatron_name(const std::string& ours, const ModelSpec* spec) {
  std::string_view rest = ours;
  const auto layer = consume_layer(rest, "blocks.");
  const std::string prefix = layer ? fmt::format("decoder.layers.{}.", *layer)
                             : rest.starts_with("final_norm") ? "decoder."
                                                              : "";
  std::vector<Spelling> all;
  const auto add = [&](std::span<const Spelling> more) {
    all.insert(all.end(), more.begin(), more.end());
  };
  if (spec && layer && spec->blocks[*layer].attention.latent) add(kInLatentLayer);
  if (spec && layer && spec->blocks[*layer].experts) add(kInExpertLayer);
  add(spellings(layer.has_value()));
  for (const Spelling& module : all) {
    if (consume(rest, module.ours)) return fmt::format("{}{}{}", prefix, module.theirs, rest);
  }
  fail("internal error: Megatron has no name for {}", ours);
}

ParamSpec part_of_expert(const ParamSpec& param, int64_t expert) {
  ParamSpec part = param;
  part.name += std::to_string(expert);
  part.shape = param.shape.with_rows(param.shape.rows() / param.experts);
  part.experts = 0;
  return part;
}

bool is_megatron_buffer(std::string_view theirs) {
  return contains(theirs, "_extra_state") || theirs.ends_with("inv_freq") ||
         theirs.ends_with("tokens_per_expert");
}

std::vector<NamedTensor::Run> runs_in_order(RowOrder order, const ParamSpec& param,
                                            const Heads& heads, int ranks) {
  std::vector<NamedTensor::Run> runs;
  if (order == RowOrder::kByChannel) {
    for (int64_t channel = 0; channel < heads.query_width(); ++channel) {
      for (const int64_t part : {0, 1, 2})
        runs.push_back({part * heads.query_width() + channel, 1});
    }
    return runs;
  }
  // The kByGroup order equals the kParts order with one rank for each key head.
  const int pieces = order == RowOrder::kByGroup ? int(heads.kv) : ranks;
  for (int piece = 0; piece < pieces; ++piece) {
    std::vector<Tile> tiles = param.tiles({piece, pieces});
    if (order == RowOrder::kPartsReversed) std::ranges::reverse(tiles);
    for (const Tile& tile : tiles) runs.push_back({tile.rows.first, tile.rows.size()});
  }
  return runs;
}

}  // namespace megalith
