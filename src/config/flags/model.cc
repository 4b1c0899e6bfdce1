#include "config/flags/model.h"

#include "base/strings.h"

namespace megalith {
namespace {

constexpr std::string_view kOrigin = "the model flags";

// These functions apply the given flags to the model spec.
void overlay(const ModelFlags& f, NormSpec& norm) {
  norm.kind = f.norm.value_or(norm.kind);
  norm.epsilon = f.norm_epsilon.value_or(norm.epsilon);
}

void overlay(const ModelFlags& f, int64_t head_size, RotarySpec& rotary) {
  if (f.rotary_percent) rotary.channels = int64_t(double(head_size) * *f.rotary_percent);
  rotary.base = f.rotary_base.value_or(rotary.base);
  if (f.llama3_scaling && rotary.original_positions == 0) {
    rotary = {rotary.channels,       rotary.base,
              /*factor=*/8,          /*original_positions=*/8192,
              /*low_freq_factor=*/1, /*high_freq_factor=*/4};
  }
  rotary.factor = f.rotary_factor.value_or(rotary.factor);
  if (rotary.original_positions > 0) rotary.factor = f.llama3_factor.value_or(rotary.factor);
}

void overlay(const ModelFlags& f, LayerSpec& layer) {
  AttentionSpec& attention = layer.attention;
  MlpSpec& mlp = layer.mlp;
  overlay(f, layer.norm);
  Heads& heads = attention.heads;
  heads = {f.heads.value_or(heads.query), f.kv_heads.value_or(heads.kv),
           f.head_size.value_or(heads.size)};
  if (f.window) attention.window = f.window_layers.empty() ? *f.window : 0;
  if (attention.rotary) overlay(f, heads.size, *attention.rotary);
  if (!layer.experts) mlp.hidden_size = f.ffn_hidden_size.value_or(mlp.hidden_size);
  if (f.tanh_gelu) mlp.activation = ActivationKind::kGeluTanh;
  if (f.swiglu) mlp.activation = ActivationKind::kSwiglu;
  if (f.no_biases) attention.out_bias = mlp.bias = false;
  attention.qkv_bias |= f.qkv_bias || f.attention_bias;
  attention.out_bias |= f.attention_bias;
  mlp.bias |= f.mlp_bias;
  attention.qk_norm |= f.qk_norm;
  layer.parallel_residual |= f.parallel_residual;
}

ModelSpec overlay(const ModelFlags& f, ModelSpec spec) {
  if (f.layers.value_or(spec.layers()) != spec.layers())
    spec.set_layers(*f.layers, spec.blocks[0], kOrigin);
  spec.hidden_size = f.hidden_size.value_or(spec.hidden_size);
  spec.max_positions = f.max_positions.value_or(spec.max_positions);
  spec.vocab = f.vocab.value_or(spec.vocab);
  spec.tied_head &= !f.untied;
  overlay(f, spec.final_norm);

  const Positions before = spec.positions();
  const Positions positions = f.rotary ? Positions::kRotary : f.positions.value_or(before);
  spec.learned_positions = positions == Positions::kLearned && !f.no_position_table;
  for (LayerSpec& layer : spec.blocks) {
    AttentionSpec& attention = layer.attention;
    if (positions != before) attention.rotary.reset();
    if (positions != before && positions == Positions::kRotary)
      attention.rotary = RotarySpec{.channels = attention.heads.size};
    overlay(f, layer);
  }
  overlay_latent_attention(f.latent, spec);
  overlay_experts(f.experts, spec);
  for (const int64_t layer : f.window_layers) {
    if (!f.window) refuse("--window-layers needs a window; add --window-size");
    if (layer >= spec.layers()) {
      refuse("--window-layers has {}, and the model has {} layers; count from 0", layer,
             spec.layers());
    }
    spec.blocks[layer].attention.window = *f.window;
  }
  return spec;
}

int64_t parse_window(const std::string& text) {
  const Values sides = split(text, ',');
  if (sides.size() != 2 || parse_integer(sides[1]) != 0) {
    refuse(
        "--window-size {} must be LEFT,0, where LEFT counts the earlier tokens seen; a window of "
        "4096 is 4095,0",
        text);
  }
  return integer_value("--window-size", sides[0], {0, kSize.most}) + 1;
}

}  // namespace

void add_model_flags(FlagTable& table, ModelFlags& f) {
  constexpr Range kAboveZero{.least = 1e-30};
  table.begin_group("Model (with --load, these must agree with it)");
  table.unstored.add("--num-layers", f.layers, kSize, "Transformer blocks (default 4)")
      .alias("--encoder-num-layers");
  table.unstored.add("--hidden-size", f.hidden_size, kSize,
                     "Width of the residual stream (default 256)");
  table.unstored.add("--ffn-hidden-size", f.ffn_hidden_size, kSize,
                     "Hidden size of the MLP (default 4x hidden; SwiGLU 8/3x)");
  table.unstored.add("--num-attention-heads", f.heads, kSize, "Query heads (default hidden / 64)");
  table.unstored.add("--group-query-attention", f.grouped_queries,
                     "Share keys and values among heads");
  table.unstored.add("--num-query-groups", f.kv_heads, kSize, "Key and value heads")
      .alias("--num-key-value-heads");
  table.unstored.add("--kv-channels", f.head_size, kSize, "Head size (default hidden / heads)");
  table.unstored.add("--max-position-embeddings", f.max_positions, kSize,
                     "Context (default --seq-length)");
  table.unstored.add("--vocab-size", f.vocab, kSize, "Vocabulary (default the tokenizer's)");
  table.unstored.add_choice<std::optional<NormKind>, NormKind>(
      "--normalization", f.norm, {{"LayerNorm", NormKind::kLayer}, {"RMSNorm", NormKind::kRms}},
      "(default LayerNorm)");
  table.unstored.add("--norm-epsilon", f.norm_epsilon, kAboveZero, "(default 1e-5)")
      .alias("--layernorm-epsilon");
  table.unstored.add("--swiglu", f.swiglu, "SwiGLU in place of GELU");
  table.unstored.add("--openai-gelu", f.tanh_gelu, "GELU's tanh form (the default with biases)");
  table.unstored.add("--no-bias-gelu-fusion", f.unfused_gelu, "GELU's erf form, as in Megatron");
  table.unstored.add_choice<std::optional<Positions>, Positions>(
      "--position-embedding-type", f.positions,
      {{"learned_absolute", Positions::kLearned},
       {"rope", Positions::kRotary},
       {"none", Positions::kNone}},
      "(default learned_absolute)");
  table.unstored.add("--use-rotary-position-embeddings", f.rotary, "The same as rope");
  table.unstored.add("--no-position-embedding", f.no_position_table,
                     "No learned table of positions");
  table.unstored.add("--rotary-percent", f.rotary_percent, kFraction,
                     "Share of a head that turns (default 1)");
  table.unstored.add("--rotary-base", f.rotary_base, kAboveZero, "(default 10000)")
      .alias("--rotary-position-embeddings-theta");
  table.unstored.add("--rotary-seq-len-interpolation-factor", f.rotary_factor, kAboveZero,
                     "Linear scaling");
  table.unstored.add("--use-rope-scaling", f.llama3_scaling, "Llama 3's rotary scaling");
  table.unstored.add("--rope-scaling-factor", f.llama3_factor, kAboveZero,
                     "Its factor (default 8)");
  table.unstored.add_custom("--window-size", Flag::Arity::kOne, "LEFT,0",
                            "Attend to LEFT earlier tokens only",
                            [&f](const Values& values) { f.window = parse_window(values[0]); });
  table.unstored.add_custom(
      "--window-layers", Flag::Arity::kList, "N", "In these layers only, counted from 0",
      [&f](const Values& values) {
        for (const std::string& value : values)
          f.window_layers.push_back(integer_value("--window-layers", value, kCount));
      });
  table.unstored.add("--disable-bias-linear", f.no_biases, "No biases in the linear layers");
  table.unstored.add("--add-qkv-bias", f.qkv_bias, "But keep the query, key and value biases");
  table.unstored.add("--add-attention-bias", f.attention_bias, "Or all of attention's");
  table.unstored.add("--add-mlp-bias", f.mlp_bias, "Or the MLP's");
  table.unstored.add("--qk-layernorm", f.qk_norm, "RMSNorm on each query and key head");
  table.unstored.add("--parallel-residual", f.parallel_residual,
                     "Attention and MLP side by side, as in Pythia");
  table.unstored.add("--untie-embeddings-and-output-weights", f.untied,
                     "Give the head its own weight");
  add_latent_flags(table, f.latent);
  add_expert_flags(table, f.experts);
}

ModelSpec new_spec(const ModelFlags& f, int64_t vocab, int64_t sequence_length) {
  const int64_t width = f.hidden_size.value_or(256);
  int64_t usual_heads = std::max<int64_t>(1, width / 64);
  while (width % usual_heads != 0) --usual_heads;
  const int64_t heads = f.heads.value_or(usual_heads);
  if (!f.head_size && width % heads != 0) {
    refuse(
        "--num-attention-heads {} does not divide --hidden-size {}; use a divisor, or set "
        "--kv-channels",
        heads, width);
  }
  if (f.qk_norm && f.norm != NormKind::kRms) {
    refuse("--qk-layernorm is implemented for RMSNorm only; add --normalization RMSNorm");
  }

  if (f.latent.on && (!f.qk_norm || f.norm_epsilon != 1e-6))
    refuse(
        "latent attention is implemented only with DeepSeek's norms; add --qk-layernorm and "
        "--norm-epsilon 1e-6");

  if (f.latent.on && (f.llama3_scaling || f.rotary_factor || f.rotary_percent.value_or(1) != 1))
    refuse(
        "latent attention's positions follow only --rotary-base, --qk-pos-emb-head-dim and "
        "--rotary-scaling-factor; leave the other rotary flags out");
  if (f.latent.on && f.latent.rope_type == "rope" && f.latent.factor > 1)
    refuse("--rotary-scaling-factor is YaRN's; leave it out, or give --rope-type yarn");

  const int64_t head_size = f.head_size.value_or(width / heads);
  const LayerSpec layer{
      .attention = {.heads = {heads, f.grouped_queries ? 1 : heads, head_size},
                    .qkv_bias = !f.no_biases,
                    .out_bias = true},
      .mlp = {.hidden_size = f.swiglu ? std::max<int64_t>(1, 8 * width / 3 / 64) * 64 : 4 * width,
              .activation = f.no_biases || f.unfused_gelu ? ActivationKind::kGeluErf
                                                          : ActivationKind::kGeluTanh,
              .bias = true}};
  ModelSpec gpt2{.vocab = vocab,
                 .hidden_size = width,
                 .max_positions = sequence_length,
                 .learned_positions = true};
  gpt2.set_layers(4, layer, kOrigin);
  ModelSpec spec = overlay(f, std::move(gpt2));
  validate(spec, kOrigin);
  if (const auto experts = spec.first_experts()) {
    if (spec.blocks[0].mlp.bias) refuse("experts have no biases; add --disable-bias-linear");
    if (experts->top_k == 1 && experts->scoring.normalises)
      refuse(
          "a softmax over one expert gives the router no gradient; add --moe-router-pre-softmax");
    if (experts->gates_shared && f.experts.shared_size.value_or(0) == 0)
      refuse("--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size; add it");
  }
  return spec;
}

Values unused_model_flags(const Settings& given, const ModelSpec& spec) {
  Values idle = check_expert_flags(given, spec);
  std::ranges::move(unused_latent_flags(given, spec), std::back_inserter(idle));
  const bool turns = spec.positions() == Positions::kRotary;
  for (const std::string flag : {"--rotary-percent", "--rotary-base", "--use-rope-scaling",
                                 "--rotary-seq-len-interpolation-factor"}) {
    if (!turns && given.contains(flag)) idle.push_back(flag + " (without rotary positions)");
  }
  if (given.contains("--rope-scaling-factor") &&
      spec.first_rotary().value_or(RotarySpec()).original_positions == 0)
    idle.emplace_back("--rope-scaling-factor (without Llama 3's scaling)");
  return idle;
}

std::optional<RotarySpec> long_range_rotary(const ModelSpec& spec) {
  for (const LayerSpec& layer : spec.blocks) {
    if (layer.attention.rotary && layer.attention.window == 0 && !layer.delta_net)
      return layer.attention.rotary;
  }
  return spec.first_rotary();
}

RotarySpec with_rotary_flags(ModelFlags flags, RotarySpec rotary) {
  flags.rotary_percent.reset();
  overlay(flags, 0, rotary);
  return rotary;
}

ModelSpec confirmed_spec(const Settings& given, const ModelSpec& loaded) {
  ModelSpec spec = loaded;
  for (const auto& [name, values] : given) {
    if (name == "--window-layers" && given.contains("--window-size")) continue;
    ModelFlags one;
    FlagTable table;
    add_model_flags(table, one);
    table.apply({{name, values}});
    if (const auto layers = given.find("--window-layers"); one.window && layers != given.end())
      table.apply({*layers});
    // Only learned position embeddings fix the context length.
    if (one.max_positions && !spec.learned_positions) spec.max_positions = *one.max_positions;
    // The other trainers' checkpoints hold their padding rows too.
    constexpr int64_t kMostPadding = 2048;
    if (one.vocab <= spec.vocab && one.vocab > spec.vocab - kMostPadding && spec.vocab % 64 == 0)
      one.vocab.reset();
    if (one.no_biases) {
      one.attention_bias = given.contains("--add-attention-bias");
      one.mlp_bias = given.contains("--add-mlp-bias");
    }
    const bool wrong_gelu = one.unfused_gelu &&
                            spec.blocks[0].mlp.activation == ActivationKind::kGeluTanh &&
                            !given.contains("--openai-gelu");
    if (one.ffn_hidden_size && !given.contains("--moe-ffn-hidden-size"))
      one.experts.hidden_size = one.ffn_hidden_size;
    if (one.grouped_queries && !given.contains("--num-query-groups")) one.kv_heads = 1;
    if (const auto rotary = long_range_rotary(spec);
        rotary && with_rotary_flags(one, *rotary) == rotary) {
      one.rotary_base = one.rotary_factor = one.llama3_factor = std::nullopt;
      one.llama3_scaling = false;
    }
    // Which groups a token may choose from depends on both flags.
    if (const auto other = given.find("--moe-router-num-groups");
        one.experts.top_groups && other != given.end())
      table.apply({*other});
    if (wrong_gelu || overlay(one, spec) != spec) {
      const bool is_rotary = one.rotary_base || one.rotary_factor || one.llama3_factor;
      refuse("{} contradicts the loaded model ({}); leave the flag out{}", spelt(name, values),
             describe(loaded),
             is_rotary && spec.first_rotary() ? ". It can change only with a longer context" : "");
    }
  }
  return spec;
}

}  // namespace megalith
