#include "model/model.h"

namespace megalith {

Model::Model(ModelSpec spec, const ModelOptions& options, Workspace& workspace, const Mesh& mesh)
    : spec_(std::move(spec)),
      type_(options.type),
      fp8_(options.fp8),
      positions_(options.positions),
      shared_width_(SharedColumns(spec_, mesh.layout().tensor).width),
      workspace_(workspace),
      mesh_(mesh),
      table_(mesh.layout(), mesh.place(), options.mapped),
      params_(build_units(options), workspace) {
  rotary_tables_.resize(units_.size());
  for (int64_t layer = 0; layer < spec_.layers(); ++layer) {
    const AttentionSpec& own = spec_.blocks[layer].attention;
    if (!own.rotary) continue;
    const auto is_alike = [&](const LayerSpec& other) {
      return other.attention.rotary == own.rotary && other.attention.query_scale == own.query_scale;
    };
    RotaryTables& tables = rotary_tables_[1 + layer];
    tables =
        rotary_tables_[1 + (std::ranges::find_if(spec_.blocks, is_alike) - spec_.blocks.begin())];
    if (tables.table) continue;
    const auto take = [&](const QueryScale& scale) {
      const Tensor table = workspace.state.take(
          DType::kF32, {rotary_rows(*own.rotary, positions_), own.rotary->channels});
      distinct_tables_.push_back({*own.rotary, scale, table});
      fill(distinct_tables_.back(), {positions_, table.rows()});
      return table;
    };
    tables.table = take({});
    if (own.query_scale != QueryScale()) tables.query_table = take(own.query_scale);
  }
  if (!options.grows) reach(positions_);
}

void Model::fill(const RotaryTable& table, Span rows) const {
  if (workspace_.is_dry() || rows.empty()) return;
  const std::vector<float> angles =
      rotary_table(table.rotary, table.scale, positions_, rows.first, rows.size());
  const Tensor part = table.values.slice(rows.first, rows.size());
  workspace_.queue().run(
      op::Copy{ConstTensor::on_host(angles.data(), DType::kF32, part.shape()), part});
  workspace_.queue().wait();
}

void Model::reach(int64_t positions) const {
  constexpr int64_t kRowsAtOnce = 1024;
  while (reached_ < std::min(positions, positions_)) {
    const Span rows{reached_, std::min(reached_ + kRowsAtOnce, positions_)};
    for (const RotaryTable& table : distinct_tables_) fill(table, rows);
    reached_ = rows.end;
  }
}

// A quantised matrix that fails this is held dequantised, which takes more memory for the same
// maths.
bool Model::suits_four_bits(const ParamSpec& param) const {
  return spec_.four_bit && param.is_linear &&
         !spec_.four_bit->skipped.contains(param.name.substr(0, param.name.rfind('.'))) &&
         param.stored_shape(mesh_.layout().tensor).columns() % FourBitRow::kGroup == 0;
}

const ParamTable& Model::build_units(const ModelOptions& options) {
  const auto begin_unit = [&](const std::string& prefix) {
    table_.begin_unit();
    return LayerContext{
        table_, spec_, prefix, float(options.init_std),
        float(options.output_init_std.value_or(options.init_std / std::sqrt(2 * spec_.layers())))};
  };
  auto embedding = std::make_unique<InputEmbedding>(begin_unit(""));
  const TokenMatrix& tokens = embedding->tokens();
  units_.push_back(std::move(embedding));
  for (int64_t layer = 0; layer < spec_.layers(); ++layer)
    units_.push_back(std::make_unique<Block>(begin_unit(block_prefix(layer)), layer));
  units_.push_back(std::make_unique<LmHead>(begin_unit(""), tokens));
  table_.assign([&](ParamSpec& param) {
    const bool frozen = !options.trainable || param.is_buffer ||
                        (spec_.lora && !trained_with(spec_.lora, param.name));
    param.optimizer = frozen ? Optimizer::kFrozen : Optimizer::kAdamW;
    param.type =
        frozen && param.shape.rank() == 2 ? options.frozen_matrix_type.value_or(type_) : type_;
    if (param.is_always_fp32) param.type = DType::kF32;
    if (frozen && suits_four_bits(param)) {
      param.type = DType::k4Bit;
      param.four_bit = spec_.four_bit->format;
    }
    const int layer = param.unit - 1;  // The embedding is the first unit.
    if (!fp8_ || !param.is_linear || !fp8_->covers(layer, spec_.layers())) return;
    param.fp8_scaling = fp8_->weight_scaling();
    if (frozen || fp8_->param_gather) param.wide_type = std::exchange(param.type, DType::kE4M3);
  });
  table_.pack();
  return table_;
}

ConstTensor Model::infer(Batch batch, Arena& slot, const std::function<void(int)>& acquire) const {
  batch.shared = take_shared(batch.size(), slot);
  Tensor x = take_hidden_states(batch.size(), slot), y = slot.take_like(x);
  for (int index = 0; index < head_index(); ++index) {
    const Arena::Scope scope(slot);
    if (acquire) acquire(index);
    call(index, batch, slot, [&](const Unit& unit, const Pass& pass) { unit.forward(pass, x, y); });
    std::swap(x, y);
  }
  return x;
}

}  // namespace megalith
