#include "zero/fp8_weights.h"

namespace megalith {
namespace {

// ZeRO's shards cut through matrices. This is a shard's part of one, filled out with zeros to whole
// rows of blocks, so that the operations on matrices take it.
struct MatrixPart {
  Span own;                  // In the bucket.
  LocalShard values, codes;  // In the scratch arena: the run's type, and room for FP8.
  Shape shape;
  Span scales;  // Its range of ParamStore::scales().
  Scaling scaling;

  Tensor matrix(const LocalShard& flat) const { return flat.values.as(flat.values.type(), shape); }
  Tensor scales_in(Tensor all) const {
    return LocalShard{all}.at(scales).as(DType::kF32, scales_shape(shape, scaling));
  }
};

void for_each_part(const ParamStore& params,
                   const std::function<void(const Bucket&, const MatrixPart&)>& use) {
  const ParamTable& table = params.table();
  Arena& scratch = params.workspace().scratch;
  Queue& queue = params.workspace().queue();
  for (const Param param : table.fp8_params()) {
    const ParamSpec& spec = table[param];
    const Bucket* bucket = params.bucket_of(param);
    if (!bucket || !bucket->layout->is_trained_fp8()) continue;
    const Shape whole = table.stored_shape(param);
    const int64_t first = table.position(param).span.first, band = kScaleBlock * whole.columns();
    const Span own = (*bucket)[Role::kMaster].span().within({first, first + whole.size()});
    // All ranks take the memory for a whole matrix, so that one rank's plan holds for the others.
    const Arena::Scope scope(scratch);
    const Tensor room = scratch.take(spec.wide_type, whole.size());
    const Tensor landed =
        table.layout().offload_optimizer ? scratch.take(DType::kF32, whole.size()) : Tensor();
    const Tensor codes = scratch.take(spec.type, whole.size());
    if (own.empty()) continue;

    const Span bands{(own.first - first) / band, ceil_div(own.end - first, band)};
    const Span elements = Span{bands.first * band, bands.end * band}.within({0, whole.size()});
    const Span scales = params.scales_of(param);
    const int64_t each = scales.size() / ceil_div(whole.rows(), kScaleBlock);
    const bool by_blocks = spec.fp8_scaling == Scaling::kBlock;
    const MatrixPart part{.own = own,
                          .values = {room.slice(0, elements.size()), first + elements.first},
                          .codes = {codes.slice(0, elements.size()), first + elements.first},
                          .shape = whole.with_rows(elements.size() / whole.columns()),
                          .scales = by_blocks ? Span{scales.first + bands.first * each,
                                                     scales.first + bands.end * each}
                                              : scales,
                          .scaling = spec.fp8_scaling.value()};

    const Tensor masters = (*bucket)[Role::kMaster].at(own),
                 on_device = landed.slice(0, own.size());
    if (landed) queue.run(op::Copy{masters, on_device});
    if (own.size() < elements.size()) queue.run(op::Fill{part.values.values});
    queue.run(op::Cast{landed ? on_device : masters, part.values.at(own)});
    use(*bucket, part);
  }
}

}  // namespace

void queue_fp8_weights(const ParamStore& params, const Mesh& mesh) {
  const auto is_made_here = [](const Bucket& b) { return b.layout->is_trained_fp8(); };
  if (std::ranges::none_of(params.buckets(), is_made_here)) return;
  Queue& queue = params.workspace().queue();
  const Arena::Scope scope(params.workspace().scratch);
  const Tensor scales = params.scales(), amax = params.workspace().scratch.take_like(scales);
  // Each rank leaves zeros where it has no part, so the maximum also spreads the scales.
  const auto agree_on = [&](Tensor values) {
    if (params.sharded(Role::kMaster))
      mesh.replicas().run(collective::AllReduce{values, /*maximum=*/true}, queue);
  };

  queue.run(op::Fill{amax});
  for_each_part(params, [&](const Bucket&, const MatrixPart& part) {
    queue.run(op::Amax{part.matrix(part.values), part.scales_in(amax)});
  });
  agree_on(amax);

  queue.run(op::Fill{scales});
  for_each_part(params, [&](const Bucket& bucket, const MatrixPart& part) {
    queue.run(op::Quantize{.x = part.matrix(part.values),
                           .amax = part.scales_in(amax),
                           .out = {part.matrix(part.codes), part.scales_in(scales), part.scaling}});
    queue.run(op::Copy{part.codes.at(part.own), bucket[Role::kWeight].at(part.own)});
  });
  agree_on(scales);
}

}  // namespace megalith
