#include "checkpoint/hf/matcher.h"

namespace megalith {
namespace {

constexpr std::array kHeadNames{"lm_head.weight", "embed_out.weight",
                                "language_model.lm_head.weight"};

// Takes an [experts, out, in] tensor. Granite's is one matrix to us. Any other is divided under the
// names that Qwen's files have if they are saved expert by expert.
bool take_experts(const std::string& name, StoredTensor tensor, const std::string& label,
                  NamedLazyTensors& weights) {
  const bool is_whole = name.ends_with("put_linear.weight");
  const bool is_up = name.ends_with(".experts.gate_up_proj");
  if (tensor.shape.size() != 3 || !(is_whole || is_up || name.ends_with(".experts.down_proj")))
    return false;
  const int64_t experts = tensor.shape[0], rows = tensor.shape[1];
  if (experts > 1 << 10 || rows < 1 || rows > 1 << 20 || (is_up && rows % 2 != 0)) return false;
  if (const auto& strides = tensor.strides;
      !strides.empty() && (strides[0] % rows != 0 || strides[0] / rows != strides[1]))
    return false;
  tensor.shape = {experts * rows, tensor.shape[2]};
  if (!tensor.strides.empty()) tensor.strides.erase(tensor.strides.begin());
  const LazyTensor all(tensor, label);
  const std::string folder = name.substr(0, name.rfind('.'));
  if (is_whole || folder.ends_with("block_sparse_moe.experts")) {
    const std::string as_saved = folder.substr(0, folder.rfind('.')) +
                                 (is_up ? ".input_linear.weight" : ".output_linear.weight");
    weights[is_whole ? name : as_saved] = all;
    return true;
  }
  for (int expert = 0; expert < experts; ++expert) {
    const Span own{expert * rows, (expert + 1) * rows};
    const auto add = [&](std::string_view matrix, Span span) {
      weights[fmt::format("{}.{}.{}.weight", folder, expert, matrix)] = all.rows(span);
    };
    add(is_up ? "gate_proj" : "down_proj", is_up ? own.part({0, 2}) : own);
    if (is_up) add("up_proj", own.part({1, 2}));
  }
  return true;
}

}  // namespace

NamedLazyTensors weights_among(const StoredTensors& tensors, const std::string& origin) {
  NamedLazyTensors weights;
  for (auto [name, tensor] : tensors) {
    const std::string label = fmt::format("{}: {}", origin, name);
    if (take_experts(name, tensor, label, weights)) continue;
    if (tensor.shape.size() == 3 && tensor.shape[1] == 1) {  // A convolution of each channel.
      tensor.shape.erase(tensor.shape.begin() + 1);
      if (!tensor.strides.empty()) tensor.strides.erase(tensor.strides.begin() + 1);
    }
    if (!is_derived_buffer(name)) weights[name] = {tensor, label};
  }
  return weights;
}

Weights TensorMatcher::take(const Naming& naming, const std::string& prefix, bool with_buffers) {
  const Param tied = spec_.tied_head ? table_.find("tokens.weight") : Param();
  Weights weights(table_.all().size());
  for (NamedTensor& layout : name_tensors(naming, spec_, table_)) {
    const ParamSpec& param = table_[layout.param];
    if (param.is_buffer && !with_buffers) continue;
    if (weights[layout.param.index].shape().rank() == 0)
      weights[layout.param.index] = LazyTensor(param.shape);
    layout.name.insert(0, prefix);
    const LazyTensor found = take_one(layout, layout.param == tied);
    weights[layout.param.index].scatter(layout.transposed ? found.transposed() : found,
                                        layout.runs);
  }
  if (tied && !table_[tied].frozen()) drop_tied_head(weights[tied.index]);
  return weights;
}

LazyTensor TensorMatcher::take_one(const NamedTensor& layout, bool tied) {
  std::vector<std::string> names = other_spellings(layout.name);
  names.insert(names.begin(), layout.name);
  // Writers that drop the duplicates of a shared tensor may keep it under the head's name.
  if (tied) names.insert(names.end(), kHeadNames.begin(), kHeadNames.end());
  for (const std::string& name : names) {
    auto found = left_.extract(name);
    if (!found) continue;
    if (const Shape shape = layout.shape(table_); found.mapped().shape() != shape) {
      not_loaded(
          "{}: {} is {}, and config.json makes it {}; use the config that came with the weights",
          origin_, name, found.mapped().shape().str(), shape.str());
    }
    return std::move(found.mapped());
  }
  not_loaded("{} has no tensor {}; the weights are incomplete or belong to another config.json{}",
             origin_, layout.name,
             table_[layout.param].name == "head.weight"
                 ? ", or \"tie_word_embeddings\" should be true there"
                 : "");
}

// A file may store a tied head again, if it equals the embedding exactly or after rounding to 16
// bits.
void TensorMatcher::drop_tied_head(const LazyTensor& embedding) {
  for (const std::string name : kHeadNames) {
    const auto head = left_.extract(name);
    if (!head) continue;
    const double rounding = head.mapped().type() == embedding.type() ? 0 : 0x1p-8;
    if (distance(embedding, head.mapped()) <= rounding) continue;
    not_loaded(
        "{}: {} differs from the embedding that config.json ties it to; set "
        "\"tie_word_embeddings\" to false",
        origin_, name);
  }
}

void TensorMatcher::require_none_left() const {
  if (left_.empty()) return;
  not_loaded(
      "{} holds {}, which the model in config.json has no place for; use the config that came "
      "with the weights",
      origin_, left_.begin()->first);
}

Weights match_weights(NamedLazyTensors tensors, const std::string& origin,
                      const ModelConfig& config, const ParamTable& table, bool with_buffers) {
  TensorMatcher matcher(std::move(tensors), origin, config.spec, table);
  Weights weights = matcher.take(config.in_weights(), "", with_buffers);
  matcher.require_none_left();
  return weights;
}

}  // namespace megalith
