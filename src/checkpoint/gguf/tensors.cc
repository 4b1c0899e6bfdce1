#include "checkpoint/gguf/tensors.h"

#include "base/strings.h"
#include "model/linears.h"

namespace megalith {
namespace {

using RowRuns = std::vector<NamedTensor::Run>;

std::string gguf_name(const std::string& ours) {
  static const std::map<std::string, std::string> kNames = {
      {"tokens", "token_embd"},
      {"positions", "position_embd"},
      {"final_norm", "output_norm"},
      {"head", "output"},
      {"norm1", "attn_norm"},
      {"norm2", "ffn_norm"},
      {"post_norm1", "post_attention_norm"},
      {"post_norm2", "post_ffw_norm"},
      {"attention.qkv", "attn_qkv"},
      {"attention.query", "attn_q"},
      {"attention.key", "attn_k"},
      {"attention.value", "attn_v"},
      {"attention.query_norm", "attn_q_norm"},
      {"attention.key_norm", "attn_k_norm"},
      {"attention.out", "attn_output"},
      {"attention.sinks", "attn_sinks.weight"},
      {"attention.query_down", "attn_q_a"},
      {"attention.query_up", "attn_q_b"},
      {"attention.latent_query_norm", "attn_q_a_norm"},
      {"attention.kv_down", "attn_kv_a_mqa"},
      {"attention.kv_norm", "attn_kv_a_norm"},
      {"attention.key_up", "attn_k_b"},
      {"attention.value_up", "attn_v_b"},
      {"mlp.post_norm", "post_ffw_norm_1"},
      {"mlp.up", "ffn_up"},
      {"mlp.gate", "ffn_gate"},
      {"mlp.value", "ffn_up"},
      {"mlp.down", "ffn_down"},
      {"experts.router", "ffn_gate_inp"},
      {"experts.gate", "ffn_gate_exps"},
      {"experts.value", "ffn_up_exps"},
      {"experts.down", "ffn_down_exps"},
      {"experts.up", "ffn_gate_up_exps"},
      {"experts.choice_bias", "exp_probs_b.bias"},
      {"experts.factors", "ffn_down_exps.scale"},
      {"experts.router_norm", "ffn_gate_inp.scale"},
      {"experts.norm", "pre_ffw_norm_2"},
      {"experts.post_norm", "post_ffw_norm_2"},
      {"shared_gate", "ffn_gate_inp_shexp"},
      {"per_layer.tokens", "per_layer_token_embd"},
      {"per_layer.projection", "per_layer_model_proj"},
      {"per_layer.input_norm", "per_layer_proj_norm"},
      {"per_layer.gate", "inp_gate"},
      {"per_layer.out", "proj"},
      {"per_layer.norm", "post_norm"},
      {"scalar", "layer_output_scale.weight"},
      {"delta_net.qkv", "attn_qkv"},
      {"delta_net.gate", "attn_gate"},
      {"delta_net.beta", "ssm_beta"},
      {"delta_net.decay", "ssm_alpha"},
      {"delta_net.convolution", "ssm_conv1d"},
      {"delta_net.log_rate", "ssm_a"},
      {"delta_net.step_bias", "ssm_dt.bias"},
      {"delta_net.norm", "ssm_norm"},
      {"delta_net.out", "ssm_out"}};
  return kNames.at(ours);
}

// We keep the value heads of one key head together, and llama.cpp cycles through the key heads.
// Each value head has `size` rows, from `first` on.
RowRuns value_heads_in_turn(const DeltaNetSpec& net, int64_t first, int64_t size) {
  const int64_t group = net.value_heads / net.key_heads;
  RowRuns runs{{0, first}};
  for (int64_t head = 0; head < net.value_heads; ++head)
    runs.push_back({first + (head % net.key_heads * group + head / net.key_heads) * size, size});
  return runs;
}

void reorder(std::span<float> values, const RowRuns& runs, int64_t width) {
  const std::vector<float> old(values.begin(), values.end());
  for (auto to = values.begin(); const auto [first, count] : runs)
    to = std::copy_n(old.begin() + first * width, count * width, to);
}

class GgufTensorList {
 public:
  GgufTensorList(const GgufModel& model, const ModelSpec& spec) : model_(model), spec_(spec) {}

  void add_param(const std::string& name, const LazyTensor& values) {
    Values words = split(name, '.');
    layer_ = nullptr;
    prefix_ = ending_ = "";
    if (words[0] == "blocks") {
      layer_ = &spec_.blocks[std::stoi(words[1])];
      prefix_ = "blk." + words[1] + ".";
      words.erase(words.begin(), words.begin() + 2);
    }
    if (words.back() == "weight" || words.back() == "bias") {
      ending_ = "." + words.back();
      words.pop_back();
    }
    const std::string module = join(words, ".");
    if (module == "experts.up" && model_.architecture.name != "gemma4")
      return add_expert_branches(values);
    if (module == "attention.kv_up") return add_latent_heads(values);
    if (module == "attention.query_norm" && layer_->attention.latent)
      return add("attention.latent_query_norm", values);
    if (module == "experts.router_norm") ending_ = "";
    const bool is_split = module == "delta_net.in" ||
                          (module == "attention.qkv" && !has(GgufArchitecture::kFusesQkv)) ||
                          (module == "mlp.up" && !has(GgufArchitecture::kFusesUp));
    is_split ? add_sections(module, values) : add(module, values);
    if (module == "tokens" && spec_.tied_head && has(GgufArchitecture::kNeedsHead))
      add("head", values);
  }

  std::vector<ExportedTensor> tensors;

 private:
  bool has(GgufArchitecture::Trait trait) const { return model_.architecture.has(trait); }

  void add_sections(const std::string& matrix, const LazyTensor& values) {
    const std::vector<LinearShape> linears = linears_of(spec_, *layer_);
    std::map<std::string, Span> rows;
    for (int64_t row = 0; const auto& [name, section] :
                          std::ranges::find(linears, matrix, &LinearShape::name)->sections) {
      Span& own = rows.try_emplace(name, Span{row, row}).first->second;
      own.end = row += section.rows;
    }
    for (const auto& [name, own] : rows) add(name, values.rows(own));
  }

  // We keep each expert's two branches together, and llama.cpp all the experts of each branch.
  void add_expert_branches(const LazyTensor& values) {
    const ExpertsSpec& experts = layer_->experts.value();
    for (const int64_t branch : {0, 1}) {
      RowRuns runs;
      for (int64_t expert = 0; expert < experts.count; ++expert)
        runs.push_back({(2 * expert + branch) * experts.hidden_size, experts.hidden_size});
      add(branch == 0 ? "experts.gate" : "experts.value", values.gather(runs));
    }
  }

  // llama.cpp multiplies each query by its keys' matrix, and so wants that transposed.
  void add_latent_heads(const LazyTensor& values) {
    const LatentHead& head = layer_->attention.latent.value().head;
    std::vector<LazyTensor> of_keys, of_values;
    for (int64_t row = 0; row < values.shape().rows(); row += head.plain + head.value) {
      of_keys.push_back(values.rows({row, row + head.plain}).transposed());
      of_values.push_back(values.rows({row + head.plain, row + head.plain + head.value}));
    }
    for (const auto& [module, matrices] :
         {std::pair("attention.key_up", of_keys), {"attention.value_up", of_values}}) {
      add(module, LazyTensor::stacked(matrices));
      tensors.back().matrices = std::ssize(matrices);
    }
  }

  void add(const std::string& module, const LazyTensor& values) {
    // Two architectures keep transformers' name for the MLP's norm.
    const std::string_view architecture = model_.architecture.name;
    const bool is_renamed =
        module == "norm2" && (architecture.starts_with("qwen35") || architecture == "gpt-oss");
    const bool is_shared =
        module.starts_with("mlp.") && layer_->experts && architecture != "gemma4";
    const std::string name =
        gguf_name(is_renamed ? "post_norm1" : module) + (is_shared ? "_shexp" : "");
    ExportedTensor& tensor = tensors.emplace_back(ExportedTensor{prefix_ + name + ending_, values});
    if (name.ends_with("_exps")) tensor.matrices = layer_->experts.value().count;
    if (module.starts_with("delta_net.")) return arrange_delta_net(module, tensor);

    // The query factor goes after any norm on the queries.
    const float offset = contains(module, "norm") && spec_.final_norm.unit_offset ? 1 : 0;
    const bool is_scaled = layer_ && module == (layer_->attention.qk_norm ? "attention.query_norm"
                                                                          : "attention.query");
    if (const auto factor = float(is_scaled ? model_.query_factor : 1);
        offset != 0 || factor != 1) {
      tensor.edit = [=](std::span<float> row) {
        for (float& value : row) value = (value + offset) * factor;
      };
    }
    if (has(GgufArchitecture::kPairsNeighbours) &&
        (module == "attention.query" || module == "attention.key")) {
      const int64_t size = tensor.rows_at_once = layer_->attention.heads.size;
      RowRuns runs;
      for (int64_t row = 0; row < size; ++row) runs.push_back({row / 2 + row % 2 * size / 2, 1});
      tensor.edit = [=](std::span<float> head) { reorder(head, runs, std::ssize(head) / size); };
    }
  }

  void arrange_delta_net(const std::string& module, ExportedTensor& tensor) const {
    const DeltaNetSpec& net = layer_->delta_net.value();
    if (module == "delta_net.norm") return;
    if (module == "delta_net.out") {
      tensor.edit = [runs = value_heads_in_turn(net, 0, net.value_size)](std::span<float> row) {
        reorder(row, runs, 1);
      };
      return;
    }
    const bool has_keys = module == "delta_net.qkv" || module == "delta_net.convolution";
    const int64_t first = has_keys ? 2 * net.key_width() : 0;
    tensor.values = tensor.values.gather(
        value_heads_in_turn(net, first, (tensor.values.shape().rows() - first) / net.value_heads));
    if (module == "delta_net.log_rate")
      tensor.edit = [](std::span<float> one) { one[0] = -std::exp(one[0]); };
  }

  const GgufModel& model_;
  const ModelSpec& spec_;
  const LayerSpec* layer_ = nullptr;  // These three are of the parameter that is being added.
  std::string prefix_, ending_;
};

}  // namespace

std::vector<ExportedTensor> gguf_tensors(const GgufModel& model, const ModelSpec& spec,
                                         const ParamTable& table, const Weights& weights) {
  GgufTensorList list(model, spec);
  for (const auto& [name, divisors] : model.rope_tensors) {
    list.tensors.push_back(
        {name, LazyTensor::ones(std::ssize(divisors)),
         [copy = divisors](std::span<float> all) { std::ranges::copy(copy, all.begin()); },
         std::ssize(divisors)});
  }
  for (const Param param : table.all()) list.add_param(table[param].name, weights[param.index]);
  return std::move(list.tensors);
}

}  // namespace megalith
