#include "checkpoint/hf/matcher.h"

#include "base/strings.h"

namespace megalith {
namespace {

constexpr std::array kHeadNames{"lm_head.weight", "embed_out.weight",
                                "language_model.lm_head.weight"};

// Puts the experts of an [experts, …] tensor one below another, if its strides allow that.
void stack_experts(const std::string& name, StoredTensor& tensor) {
  const bool is_bias = name.ends_with("_proj_bias");
  if (!(contains(name, ".experts.") || name.ends_with("put_linear.weight")) ||
      tensor.shape.size() != (is_bias ? 2 : 3))
    return;
  const int64_t experts = tensor.shape[0], rows = tensor.shape[1];
  if (experts > 1 << 10 || rows < 1 || rows > 1 << 20) return;
  if (std::vector<int64_t>& strides = tensor.strides; !strides.empty()) {
    if (strides[0] % rows != 0 || strides[0] / rows != strides[1]) return;
    strides.erase(strides.begin());
  }
  tensor.shape.erase(tensor.shape.begin());
  tensor.shape[0] *= experts;
}

// Stacks change(matrix) for each of the file's matrices.
template <typename Change>
LazyTensor change_each(const NamedTensor& layout, const LazyTensor& all, const Change& change) {
  if (!layout.transposed && !layout.alternates) return all;
  std::vector<LazyTensor> changed;
  for (Partition each{0, int(layout.matrices())}; each.index < each.count; ++each.index)
    changed.push_back(change(all.rows(Span{0, all.shape().rows()}.part(each))));
  return LazyTensor::stacked(changed);
}

}  // namespace

LazyTensor from_file(const NamedTensor& layout, const LazyTensor& stored) {
  const auto in_our_order = [&](const LazyTensor& matrix) {
    return layout.alternates ? matrix.even_then_odd() : matrix;
  };
  if (!layout.experts_vary_fastest) {
    return change_each(layout, stored, [&](const LazyTensor& matrix) {
      return in_our_order(layout.transposed ? matrix.transposed() : matrix);
    });
  }
  const LazyTensor columns = stored.transposed();
  std::vector<LazyTensor> matrices;
  for (int64_t expert = 0; expert < layout.experts; ++expert) {
    std::vector<NamedTensor::Run> own;
    for (int64_t at = expert; at < columns.shape().rows(); at += layout.experts)
      own.push_back({at, 1});
    matrices.push_back(in_our_order(columns.gather(own).transposed()));
  }
  return LazyTensor::stacked(matrices);
}

LazyTensor as_in_file(const NamedTensor& layout, const LazyTensor& parameter) {
  return change_each(layout, parameter.gather(layout.runs), [&](LazyTensor matrix) {
    if (layout.alternates) matrix = matrix.halves_in_turn();
    return layout.transposed ? matrix.transposed() : matrix;
  });
}

NamedLazyTensors weights_among(const StoredTensors& tensors, const std::string& origin) {
  NamedLazyTensors weights;
  for (auto [name, tensor] : tensors) {
    const std::string label = fmt::format("{}: {}", origin, name);
    stack_experts(name, tensor);
    if (tensor.shape.size() == 3 && tensor.shape[1] == 1) {  // A convolution of each channel.
      tensor.shape.erase(tensor.shape.begin() + 1);
      if (!tensor.strides.empty()) tensor.strides.erase(tensor.strides.begin() + 1);
    }
    if (!is_derived_buffer(name)) weights[name] = {tensor, label};
  }
  return weights;
}

// transformers can also save a layer's experts as it holds them, in two tensors. Those are divided
// under the names of Qwen's files.
void TensorMatcher::split_fused_experts() {
  const int experts = int(spec_.first_experts().value_or(ExpertsSpec()).count);
  NamedLazyTensors parts;
  std::erase_if(left_, [&](const auto& entry) {
    const std::string& name = entry.first;
    const LazyTensor& all = entry.second;
    const bool is_up = name.ends_with(".experts.gate_up_proj");
    if (!is_up && !name.ends_with(".experts.down_proj")) return false;
    for (int expert = 0; expert < experts; ++expert) {
      const Span own = Span{0, all.shape().rows()}.part({expert, experts});
      const auto add = [&](std::string_view matrix, Span span) {
        parts[fmt::format("{}.{}.{}.weight", name.substr(0, name.rfind('.')), expert, matrix)] =
            all.rows(span);
      };
      add(is_up ? "gate_proj" : "down_proj", is_up ? own.part({0, 2}) : own);
      if (is_up) add("up_proj", own.part({1, 2}));
    }
    return experts > 0;
  });
  left_.merge(parts);
}

Weights TensorMatcher::take(const Naming& naming, const std::string& prefix, bool with_buffers) {
  const Param tied = spec_.tied_head ? table_.find("tokens.weight") : Param();
  Weights weights(table_.all().size());
  if (stores_each_expert(naming.family)) split_fused_experts();
  for (NamedTensor& layout : name_tensors(naming, spec_, table_, with_buffers)) {
    const ParamSpec& param = table_[layout.param];
    if (weights[layout.param.index].shape().rank() == 0)
      weights[layout.param.index] = LazyTensor(param.shape);
    layout.name.insert(0, prefix);
    const LazyTensor found = take_one(layout, layout.param == tied);
    weights[layout.param.index].scatter(from_file(layout, found), layout.runs);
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
