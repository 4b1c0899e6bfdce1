#include "model/model.h"

namespace megalith {

Model::Model(ModelSpec spec, const ModelOptions& options, Workspace& workspace, const Mesh& mesh)
    : spec_(std::move(spec)),
      type_(options.type),
      fp8_(options.fp8),
      workspace_(workspace),
      mesh_(mesh),
      table_(mesh.layout(), mesh.place(), options.mapped),
      params_(build_units(options), workspace) {
  rotary_tables_.resize(units_.size());
  for (int64_t layer = 0; layer < spec_.layers(); ++layer) {
    const std::optional<RotarySpec>& rotary = spec_.blocks[layer].attention.rotary;
    if (!rotary) continue;
    int64_t first = 0;
    while (spec_.blocks[first].attention.rotary != rotary) ++first;
    rotary_tables_[1 + layer] =
        first < layer ? rotary_tables_[1 + first] : make_rotary_table(*rotary, options.positions);
  }
}

Tensor Model::make_rotary_table(const RotarySpec& rotary, int64_t positions) const {
  const Tensor table = workspace_.state.take(DType::kF32, {positions, rotary.channels});
  if (workspace_.is_dry()) return table;
  const std::vector<float> angles = rotary_table(rotary, positions);
  workspace_.queue().run(
      op::Copy{ConstTensor::on_host(angles.data(), DType::kF32, table.shape()), table});
  workspace_.queue().wait();
  return table;
}

const ParamTable& Model::build_units(const ModelOptions& options) {
  const Init init{
      float(options.init_std),
      float(options.output_init_std.value_or(options.init_std / std::sqrt(2 * spec_.layers())))};
  table_.begin_unit();
  auto embedding = std::make_unique<InputEmbedding>(table_, spec_, init);
  const TokenMatrix& tokens = embedding->tokens();
  units_.push_back(std::move(embedding));
  for (int64_t layer = 0; layer < spec_.layers(); ++layer) {
    table_.begin_unit();
    units_.push_back(std::make_unique<Block>(table_, spec_, init, layer));
  }
  table_.begin_unit();
  units_.push_back(std::make_unique<LmHead>(table_, spec_, init, tokens));
  table_.assign([&](ParamSpec& param) {
    const bool frozen = !options.trainable || (spec_.lora && !trained_with(spec_.lora, param.name));
    param.optimizer = frozen ? Optimizer::kFrozen : Optimizer::kAdamW;
    param.type =
        frozen && param.shape.rank() == 2 ? options.frozen_matrix_type.value_or(type_) : type_;
    const int layer = param.unit - 1;  // The embedding is the first unit.
    if (!fp8_ || !param.is_linear || !fp8_->covers(layer, spec_.layers())) return;
    param.fp8_scaling = fp8_->weight_scaling();
    if (frozen || fp8_->param_gather) param.wide_type = std::exchange(param.type, DType::kE4M3);
  });
  table_.pack();
  return table_;
}

ConstTensor Model::infer(const Batch& batch, Arena& slot) const {
  Tensor x = take_hidden_states(batch.size(), slot), y = slot.take_like(x);
  for (int index = 0; index < head_index(); ++index) {
    const Arena::Scope scope(slot);
    call(index, batch, slot, [&](const Unit& unit, const Pass& pass) { unit.forward(pass, x, y); });
    std::swap(x, y);
  }
  return x;
}

}  // namespace megalith
