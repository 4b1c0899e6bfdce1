#include "checkpoint/megatron/args.h"

#include <numeric>

#include "base/strings.h"
#include "checkpoint/megatron/expert_args.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_save.h"

namespace megalith {
namespace {

// Arguments that change the maths in ways that we do not implement, forks' included. Each is
// harmless if it is absent or false, or has its `plain` value.
struct Unsupported {
  std::string_view name, meaning, plain;
};
constexpr Unsupported kUnsupported[] = {
    {"num_experts_switch", "Switch layers"},
    {"hybrid_override_pattern", "Mamba layers"},
    {"is_hybrid_model", "Mamba layers"},
    {"experimental_attention_variant", "linear or sparse attention"},
    {"heterogeneous_layers_config_path", "layers of different shapes"},
    {"mtp_num_layers", "multi-token prediction"},
    {"retro_add_retriever", "retrieval"},
    {"squared_relu", "squared ReLU"},
    {"geglu", "GeGLU"},
    {"quick_geglu", "GeGLU"},
    {"glu_activation", "a fork's gated MLP"},
    {"glu_linear_offset", "an offset in the gated MLP"},
    {"activation_func_clamp_value", "a clamped activation"},
    {"apply_residual_connection_post_layernorm", "a residual taken after the norm"},
    {"parallel_attn", "Falcon's block"},
    {"use_parallel_residual", "a fork's parallel block"},
    {"embed_layernorm", "a norm on the embedding"},
    {"rotary_interleaved", "rotation of neighbouring channels"},
    {"no_rope_freq", "layers without positions"},
    {"use_alibi", "ALiBi"},
    {"window_attn_skip_freq", "a window on some layers"},
    {"softmax_type", "attention sinks", "vanilla"},
    {"softmax_scale", "another attention scale"},
    {"qk_l2_norm", "L2-normalised queries and keys"},
    {"attention_output_gate", "gated attention"},
    {"attn_logit_softcapping", "capped logits"},
    {"final_logit_softcapping", "capped logits"},
    {"use_mup", "muP's multipliers"},
};

constexpr std::pair<std::string_view, Positions> kPositions[] = {
    {"learned_absolute", Positions::kLearned},
    {"rope", Positions::kRotary},
    {"none", Positions::kNone},
    {"megatron.enums.PositionEmbeddingType(2)", Positions::kLearned},  // BigScience's "absolute".
};

Positions read_positions(const StoredArgs& args) {
  Positions positions =
      args.flag("add_position_embedding", true) ? Positions::kLearned : Positions::kNone;
  if (const PyValue& type = args["position_embedding_type"]; !type.is_none()) {
    const auto* known =
        std::ranges::find(kPositions, type.str(), [](auto pair) { return pair.first; });
    if (known == std::end(kPositions))
      args.unsupported("position_embedding_type", "other positions");
    if (known->second != Positions::kLearned) positions = known->second;
  }
  return args.flag("use_rotary_position_embeddings") ? Positions::kRotary : positions;
}

RotarySpec read_rotary(const StoredArgs& args, int64_t head_size) {
  RotarySpec rotary{
      .channels = int64_t(double(head_size) * args.real({"rotary_percent"}, 1, kFraction)),
      .base = args.real({"rotary_base", "rope_theta"}, 10000),
      .factor = args.real({"rotary_seq_len_interpolation_factor"}, 1)};
  if (!args.flag("use_rope_scaling")) return rotary;
  if (rotary.factor != 1) args.unsupported("use_rope_scaling", "on top of linear scaling");
  return {rotary.channels,
          rotary.base,
          args.real({"rope_scaling_factor"}, 8),
          /*original_positions=*/8192,
          /*low_freq_factor=*/1,
          /*high_freq_factor=*/4};
}

LayerSpec read_layer(const StoredArgs& args, int64_t hidden_size) {
  LayerSpec layer;
  auto [norm, attention, mlp] = std::tie(layer.norm, layer.attention, layer.mlp);
  const int64_t heads = args.size({"num_attention_heads"});
  attention.heads = {
      heads,
      args.size({args.flag("group_query_attention") ? "num_query_groups" : "num_key_value_heads"},
                heads),
      args.size({"kv_channels"}, hidden_size / heads)};

  const std::string norm_name = lower_case(args["normalization"].str());
  if (norm_name == "rmsnorm" || args.flag("use_rms_norm")) {
    norm.kind = NormKind::kRms;
  } else if (norm_name != "layernorm" && args["normalization"].str() != "None") {
    args.unsupported("normalization", "another norm");
  }
  norm.epsilon = args.real({"norm_epsilon", "layernorm_epsilon"}, 1e-5);
  attention.qk_norm = args.flag("qk_layernorm");
  if (attention.qk_norm && norm.kind != NormKind::kRms)
    args.unsupported("qk_layernorm", "with LayerNorm");

  attention.out_bias = mlp.bias = args.flag("add_bias_linear", true);
  attention.qkv_bias = mlp.bias || args.flag("add_qkv_bias");
  mlp.hidden_size = args.size({"ffn_hidden_size"}, 4 * hidden_size);
  // The fused kernel is the tanh form, and it needs a bias.
  const bool tanh = args.flag("openai_gelu") || (mlp.bias && args.flag("bias_gelu_fusion", true));
  mlp.activation = args.flag("swiglu") ? ActivationKind::kSwiglu
                   : tanh              ? ActivationKind::kGeluTanh
                                       : ActivationKind::kGeluErf;

  if (read_positions(args) == Positions::kRotary)
    attention.rotary = read_rotary(args, attention.heads.size);
  if (const PyValue& window = args["window_size"];
      window.is_true() && window.item(0).integer != -1) {
    const auto sides = window.counts();
    if (!sides || sides->size() != 2 || sides->back() != 0)
      args.unsupported("window_size", "not causal");
    attention.window = sides->front() + 1;
  }
  return layer;
}

ModelSpec read_spec(const StoredArgs& args, const std::string& origin) {
  ModelSpec spec{.vocab = args.size({"padded_vocab_size"}, 1),
                 .hidden_size = args.size({"hidden_size"}),
                 .max_positions = args.size({"max_position_embeddings"}),
                 .learned_positions = read_positions(args) == Positions::kLearned,
                 .tied_head = !args.flag("untie_embeddings_and_output_weights")};
  spec.set_layers(args.size({"num_layers", "encoder_num_layers"}),
                  read_layer(args, spec.hidden_size), origin);
  read_latent_attention_args(args, spec);
  read_expert_args(args, spec);
  validate(spec, origin);
  return spec;
}

// Megatron's layers are all alike but for their experts, so the first stands for them.
pickled::Dict args_for(const ModelConfig& config, DType type) {
  using namespace pickled;
  const ModelSpec& spec = config.spec;
  const LayerSpec& layer = spec.blocks.at(0);
  const auto [norm, attention, mlp] = std::tie(layer.norm, layer.attention, layer.mlp);
  const RotarySpec rotary = attention.rotary.value_or(RotarySpec());
  const bool turns = attention.rotary.has_value(), llama3 = rotary.original_positions > 0;
  const bool tanh = mlp.activation == ActivationKind::kGeluTanh;
  const auto whole_or_real = [](double x) {
    return x < 0x1p53 && x == double(int64_t(x)) ? integer(int64_t(x)) : real(x);
  };
  // Megatron truncates the rotary fraction, so an inexact one is rounded up.
  const double fraction =
      turns ? std::min(1., double(rotary.channels) / double(spec.heads().size) + 1e-12) : 1;
  return {
      {"num_layers", integer(spec.layers())},
      {"hidden_size", integer(spec.hidden_size)},
      {"ffn_hidden_size", integer(mlp.hidden_size)},
      {"num_attention_heads", integer(spec.heads().query)},
      {"group_query_attention", boolean(spec.heads().group() > 1)},
      {"num_query_groups", integer(spec.heads().kv)},
      {"kv_channels", integer(spec.heads().size)},
      {"max_position_embeddings", integer(spec.max_positions)},
      {"seq_length", integer(spec.max_positions)},
      {"padded_vocab_size", integer(spec.vocab)},
      {"make_vocab_size_divisible_by", integer(std::gcd(spec.vocab, 128))},
      {"normalization", text(norm.kind == NormKind::kRms ? "RMSNorm" : "LayerNorm")},
      {"norm_epsilon", real(norm.epsilon)},
      {"layernorm_epsilon", real(norm.epsilon)},
      {"apply_layernorm_1p", boolean(false)},
      {"qk_layernorm", boolean(attention.qk_norm)},
      {"swiglu", boolean(mlp.gated())},
      {"bias_gelu_fusion", boolean(tanh && mlp.bias)},
      {"openai_gelu", boolean(tanh && !mlp.bias)},
      {"add_bias_linear", boolean(mlp.bias)},
      {"add_qkv_bias", boolean(attention.qkv_bias)},
      {"untie_embeddings_and_output_weights", boolean(!spec.tied_head)},
      {"position_embedding_type", text(kPositions[int(spec.positions())].first)},
      {"add_position_embedding", boolean(spec.learned_positions)},
      {"use_rotary_position_embeddings", boolean(turns)},
      {"rotary_percent", real(fraction)},
      {"rotary_base", whole_or_real(rotary.base)},
      {"rotary_seq_len_interpolation_factor",
       llama3 || rotary.factor == 1 ? none() : whole_or_real(rotary.factor)},
      {"use_rope_scaling", boolean(llama3)},
      {"rope_scaling_factor", real(llama3 ? rotary.factor : 8)},
      {"window_size",
       attention.window ? tuple({integer(attention.window - 1), integer(0)}) : none()},
      {"hidden_dropout", real(config.dropout.hidden)},
      {"attention_dropout", real(config.dropout.attention)},
      {"tensor_model_parallel_size", integer(1)},
      {"pipeline_model_parallel_size", integer(1)},
      {"data_parallel_random_init", boolean(false)},
      {"transformer_impl", text("transformer_engine")},
      {"ckpt_format", text("torch")},
      {"params_dtype", global(torch_type(type).dtype)},
      {"bf16", boolean(type == DType::kBF16)},
      {"fp16", boolean(type == DType::kF16)},
      {"consumed_train_samples", integer(0)},
      {"consumed_valid_samples", integer(0)},
  };
}

}  // namespace

int64_t stored_size(const PyValue& args, StoredArgs::Names names, std::optional<int64_t> fallback,
                    const std::string& origin) {
  for (const std::string_view name : names) {
    if (args[name].is_none()) continue;
    const int64_t value = args[name].count().value_or(0);
    if (value >= 1 && value <= 1 << 24) return value;
    damaged_file(origin, fmt::format("has {} as its argument {}", args[name].str(), name));
  }
  if (!fallback)
    not_loaded("{} has no argument {}; is it a GPT's checkpoint?", origin, *names.begin());
  return *fallback;
}

Architecture megatron_architecture(const PyValue& top, const std::string& origin) {
  const StoredArgs args(top["args"], origin);
  for (const auto& [name, meaning, plain] : kUnsupported) {
    if (args.flag(name) && args[name].str() != plain) args.unsupported(name, meaning);
  }
  constexpr Range kRate{0, 0.999};
  const double hidden = args.real({"hidden_dropout"}, 0.1, kRate);
  return {
      .spec = read_spec(args, origin),
      .dropout = {hidden, hidden, args.real({"attention_dropout"}, 0.1, kRate)},
      // Megatron-DeepSpeed added this argument when it changed the order of QKV, and did not change
      // the checkpoint version.
      .qkv = args["ds_sequence_parallel_fpdt"].is_none() ? RowOrder::kByGroup : RowOrder::kParts,
      .zero_centered_gamma =
          args.flag("apply_layernorm_1p") || args.flag("layernorm_zero_centered_gamma")};
}

void read_run(const PyValue& top, Source& source) {
  const PyValue& args = top["args"];
  constexpr int kMaxArguments = 1 << 12;
  for (int count = 0; const auto& [name, value] : args.entries()) {
    if (count++ < kMaxArguments) source.arguments[name->str(0)] = value->str(1);
  }
  const auto first_count = [](std::initializer_list<const PyValue*> values) -> int64_t {
    for (const PyValue* value : values) {
      if (const auto count = value->count(); count > 0) return *count;
    }
    return 0;
  };
  RunState state{
      .iteration = first_count({&top["iteration"], &top["total_iters"], &top["global_steps"]}),
      .consumed_samples = first_count({&args["consumed_train_samples"], &top["global_samples"]}),
      .updated_samples = first_count(
          {&top["opt_param_scheduler"]["num_steps"], &top["lr_scheduler"]["num_steps"]})};
  if (state.iteration == 0 || fs::weakly_canonical(source.folder).filename() == "release") return;
  state.updates =
      std::clamp<int64_t>(top["lr_scheduler"]["num_iters"].count().value_or(
                              state.iteration - top["skipped_steps"].count().value_or(0)),
                          0, state.iteration);
  if (state.updated_samples == 0) {  // Other schedulers count updates, and not samples.
    state.updated_samples = state.updates * (state.consumed_samples / state.iteration);
  }
  source.state = state;
}

// Megatron expresses a model if its arguments read back as that model.
std::string pickled_args(const ModelConfig& config, DType type,
                         const std::map<std::string, std::string>& more) {
  const auto& blocks = config.spec.blocks;
  const auto differs_in_rotary = [&](const LayerSpec& layer) {
    return layer.attention.rotary != blocks[0].attention.rotary;
  };
  if (const auto experts = config.spec.first_experts()) {
    const Scoring& scoring = experts->scoring;
    if (scoring.groups > 0 && scoring.group_best != experts->top_k / scoring.top_groups)
      refuse(
          "Megatron scores a group of experts by its best {}, and this model by its best {}; use "
          "--to hf",
          experts->top_k / scoring.top_groups, scoring.group_best);
    if (scoring.is_sigmoid && !scoring.normalises && experts->top_k > 1)
      refuse("Megatron has no arguments for a sigmoid router without norm_topk_prob; use --to hf");
  }
  if (std::ranges::any_of(blocks, differs_in_rotary))
    refuse(
        "Megatron has no arguments for this model's rotary positions on some layers only; use --to "
        "hf");
  pickled::Dict all = args_for(config, type);
  add_expert_args(config.spec, all);
  for (const auto& [name, value] : more) {
    const auto whole = parse_integer(value);
    const auto real = parse_real(value);
    all.emplace_back(name, whole             ? pickled::integer(*whole)
                           : real            ? pickled::real(*real)
                           : value == "True" ? pickled::boolean(true)
                                             : pickled::text(value));
  }
  std::string args = pickled::object("argparse.Namespace", all);
  const std::string origin = "Megatron's arguments", pickle = pickled::whole(args);
  std::string_view rest = pickle;
  PickleGlobals seen;
  Unpickler unpickler(origin, seen);
  ModelSpec read = read_spec({unpickler.read(rest), origin}, origin);
  const ModelSpec& spec = config.spec;
  read.padding_token = spec.padding_token;
  if (read == spec) return args;
  const auto [theirs, ours] =
      std::mismatch(read.blocks.begin(), read.blocks.end(), spec.blocks.begin());
  const auto biases_of = [](const LayerSpec& layer) {
    return std::tuple(layer.attention.qkv_bias, layer.attention.out_bias, layer.mlp.bias);
  };
  if (ours == spec.blocks.end()) refuse("Megatron has no arguments for this model; use --to hf");
  refuse("Megatron has no arguments for this model's {}; use --to hf",
         ours->parallel_residual                              ? "parallel residual"
         : theirs->attention.window != ours->attention.window ? "window on some layers only"
         : theirs->experts != ours->experts                   ? "kind of experts"
         : ours != spec.blocks.begin()                        ? "layers that differ from each other"
         : theirs->attention.rotary != ours->attention.rotary ? "rotary scaling"
         : biases_of(*theirs) != biases_of(*ours)             ? "choice of biases"
                                                              : "kind of layer");
}

}  // namespace megalith
