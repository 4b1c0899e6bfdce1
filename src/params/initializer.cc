#include "params/initializer.h"

#include <cmath>

#include "params/four_bit_tensor.h"

namespace megalith {
namespace {

// FNV-1a. By name, so that adding a parameter to a model changes no other's initial value.
uint32_t site_of(std::string_view name) {
  uint32_t hash = 2166136261U;
  for (const unsigned char c : name) hash = (hash ^ c) * 16777619U;
  return hash;
}

std::vector<float> draw_uniform(RandomKey key, const ParamSpec& spec, Span rows, Span columns) {
  std::vector<float> values;
  for (int64_t row = rows.first; row < rows.end; ++row) {
    for (int64_t column = columns.first; column < columns.end; ++column) {
      const float value =
          spec.constant + spec.bound * (2 * uniform(draw(key, column / 4, row, 0)[column % 4]) - 1);
      values.push_back(spec.is_logarithm ? std::log(value) : value);
    }
  }
  return values;
}

}  // namespace

ParamInitializer::ParamInitializer(const ParamStore& params)
    : params_(params),
      queue_(params.workspace().queue()),
      scope_(params.workspace().scratch),
      landed_(params.workspace().scratch.take(DType::kF32, kPiece)),
      converted_(params.workspace().scratch.take(DType::kF32, kPiece)) {
  const ParamTable& table = params.table();
  int64_t most = 0;
  DType type = DType::kBF16;
  for (const Param param : table.fp8_params()) {
    if (!table[param].frozen()) continue;
    most = std::max(most, table.stored_shape(param).size());
    type = table[param].wide_type;
  }
  if (most == 0) return;
  Arena& scratch = params.workspace().scratch;
  wide_ = scratch.take(type, most);
  codes_ = scratch.take(DType::kE4M3, most);
  amax_ = scratch.take(DType::kF32, 1);
}

void ParamInitializer::put(ConstTensor from, Tensor to) const {
  if (from.type() == to.type()) return queue_.run(op::Copy{from, to});
  if (from.memory() == Memory::kHost) {
    const Tensor landed = landed_.as(from.type(), from.shape());
    queue_.run(op::Copy{from, landed});
    from = landed;
  }
  if (to.memory() == Memory::kDevice) return queue_.run(op::Cast{from, to});
  const Tensor converted = converted_.as(to.type(), to.shape());
  queue_.run(op::Cast{from, converted});
  queue_.run(op::Copy{converted, to});
}

void ParamInitializer::fill(Param param, Role role, Span rows, const Source& source) const {
  const Bucket* bucket = params_.bucket_of(param);
  if (!bucket) return;
  const bool in_fp8 = is_fp8(bucket->layout->type);
  if (in_fp8 && role == Role::kWeight) {
    MEGALITH_CHECK(rows.size() == params_.table()[param].shape.rows());
    return fill_fp8(param, (*bucket)[role], source);
  }
  std::vector<LocalShard> targets{(*bucket)[role]};
  if (role == Role::kMaster && !in_fp8) targets.push_back((*bucket)[Role::kWeight]);
  fill(param, targets, rows, source);
}

// The scales depend on the whole matrix, so a rank casts all of it and keeps its own shard.
void ParamInitializer::fill_fp8(Param param, const LocalShard& target, const Source& source) const {
  const ParamTable& table = params_.table();
  const Shape shape = table.stored_shape(param);
  const int64_t first = table.position(param).span.first;
  fill(param, {{wide_.slice(0, shape.size()), first}}, {0, table[param].shape.rows()}, source);

  const Scaling scaling = table[param].fp8_scaling.value();
  const Tensor scales = LocalShard{params_.scales()}.at(params_.scales_of(param));
  op::Quantize cast{.x = wide_.as(wide_.type(), shape),
                    .out = {codes_.as(codes_.type(), shape),
                            scales.as(DType::kF32, scales_shape(shape, scaling)), scaling}};
  if (scaling == Scaling::kTensor) {
    queue_.run(op::Fill{amax_});
    queue_.run(op::Amax{cast.x, amax_});
    cast.amax = amax_;
  }
  queue_.run(cast);
  const Span own = target.span().within({first, first + shape.size()});
  if (!own.empty()) queue_.run(op::Copy{LocalShard{codes_, first}.at(own), target.at(own)});
}

void ParamInitializer::fill(Param param, const std::vector<LocalShard>& targets, Span rows,
                            const Source& source) const {
  const Span kept = targets.back().span();
  const ParamTable& table = params_.table();
  for (const Tile& tile : table[param].tiles(table.place().tensor, table.place().expert)) {
    const int64_t width = table.shape_in_memory(param).columns(),
                  most = kPiece / tile.columns.size();
    const int64_t origin =
        table.position(param).span.first + (tile.stored_row - tile.rows.first) * width;
    const Span wanted = rows.within(tile.rows);
    for (int64_t row = wanted.first; row < wanted.end; row += most) {
      const Span piece = wanted.within({row, row + most});
      const Span flat{origin + piece.first * width, origin + piece.end * width};
      if (flat.within(kept).empty()) continue;
      const ConstTensor values = source(piece, tile.columns);
      for (const LocalShard& target : targets) {
        const Span part = flat.within(target.span());
        if (part.empty()) continue;
        put(values.as(values.type(), flat.size()).slice(part.first - flat.first, part.size()),
            target.at(part));
      }
      if (values.memory() == Memory::kHost) queue_.wait();  // The source reuses its buffer.
    }
  }
}

// Only the start-up check's miniature model has 4-bit weights that are not loaded.
void ParamInitializer::initialise_four_bit(Param param, RandomKey key) const {
  ParamSpec spec = params_.table()[param];
  spec.bound = std::sqrt(3.0F) * spec.init_std;
  const FourBitTensor tensor = quantize_to_nf4(
      spec.shape,
      [&](Span rows, float* to) {
        std::ranges::copy(draw_uniform(key, spec, rows, {0, spec.shape.columns()}), to);
      },
      spec.name);
  const int64_t width = params_.table().shape_in_memory(param).columns();
  std::string bytes;
  fill(param, Role::kWeight, {0, spec.shape.rows()}, [&](Span rows, Span columns) {
    bytes.resize(rows.size() * width);
    for (int64_t i = 0; i < rows.size(); ++i)
      tensor.write_row(rows.first + i, columns, &bytes[i * width]);
    return Tensor::on_host(bytes.data(), DType::k4Bit, {rows.size(), width});
  });
}

void ParamInitializer::initialise(Param param, uint32_t seed) const {
  constexpr uint32_t kBeforeAllSteps = 0xFFFFFFFF;  // Keeps these draws apart from dropout's.
  const ParamSpec& spec = params_.table()[param];
  const RandomKey key{seed, kBeforeAllSteps, site_of(spec.name)};
  if (spec.type == DType::k4Bit) return initialise_four_bit(param, key);
  std::vector<float> drawn;  // Only small parameters, such as adapters, are uniform.
  fill(param, params_.source_role(param), {0, spec.shape.rows()}, [&](Span rows, Span columns) {
    const Tensor values = landed_.as(DType::kF32, {rows.size(), columns.size()});
    if (spec.bound > 0) {
      drawn = draw_uniform(key, spec, rows, columns);
      return Tensor::on_host(drawn.data(), DType::kF32, values.shape());
    }
    if (spec.init_std > 0) {
      queue_.run(op::FillNormal{values, spec.init_std, key, rows.first, columns.first});
    } else {
      queue_.run(op::Fill{values, spec.constant});
    }
    return values;
  });
}

void ParamInitializer::initialise(uint32_t seed) const {
  for (const Param param : params_.table().all()) initialise(param, seed);
}

}  // namespace megalith
