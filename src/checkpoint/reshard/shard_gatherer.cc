#include "checkpoint/reshard/shard_gatherer.h"

#include "checkpoint/reshard/rectangles.h"
#include "comm/topology.h"
#include "params/initializer.h"

namespace megalith {
namespace {

constexpr int64_t kPiece = ParamInitializer::kPiece;

}  // namespace

ShardGatherer::ShardGatherer(const ParamStore& params, const Mesh& mesh, Group& host,
                             const Snapshot* snapshot)
    : params_(params),
      mesh_(mesh),
      host_(host),
      snapshot_(snapshot),
      scope_(params.workspace().host),
      passing_(params.workspace().host.take(DType::kF32, kPiece)),
      collected_(params.workspace().host.take(DType::kF32, kPiece)) {
  if (params.scales()) masters_ = params.workspace().host.take(DType::kF32, kPiece);
}

std::vector<ShardGatherer::Piece> ShardGatherer::pieces(const NamedTensor& layout,
                                                        Role role) const {
  const Shape shape = params_.table()[layout.param].shape;
  const int64_t most = kPiece / shape.columns();
  // Rows of a transposed tensor in the file are our columns, so each band reads the whole matrix.
  const int64_t band = layout.transposed ? 16 * kPiece / shape.rows() + 1 : shape.columns();
  std::vector<Piece> pieces;
  for (int64_t column = 0; column < shape.columns(); column += band) {
    for (const auto [first, count] : layout.runs) {
      for (int64_t row = first; row < first + count; row += most) {
        pieces.push_back({&layout,
                          role,
                          {row, std::min(row + most, first + count)},
                          {column, std::min(column + band, shape.columns())}});
      }
    }
  }
  return pieces;
}

void ShardGatherer::collect(const Piece& piece, int writer) {
  const ParamTable& table = params_.table();
  const Param param = piece.layout->param;
  // If several ranks hold a replica, the one nearest to the writer sends it.
  MeshCoordinate keeper = mesh_.layout().place_of(writer);
  keeper.stage.index = mesh_.layout().stage_of(table.buckets()[table.position(param).bucket].unit);
  const Span ranks = table[param].shard_dim == ShardDim::kNone
                         ? Span{keeper.tensor.index, keeper.tensor.index + 1}
                         : Span{0, keeper.tensor.count};
  for (keeper.tensor.index = int(ranks.first); keeper.tensor.index < ranks.end;
       ++keeper.tensor.index) {
    for (const Tile& tile : table[param].tiles(keeper.tensor)) {
      collect_tile(piece, tile, keeper, writer);
    }
  }
}

void ShardGatherer::download(ConstTensor from, Tensor to) const {
  const bool rounds = from.type() != to.type();
  const Tensor landed = rounds ? masters_.slice(0, from.size()) : to;
  if (snapshot_) {
    std::ranges::copy(from.host<char>(), landed.host<char>().begin());
  } else {
    Queue& queue = params_.workspace().queue();
    queue.run(op::Copy{from, landed});
    queue.wait();
  }
  if (!rounds) return;
  MEGALITH_CHECK(to.type() == DType::kBF16);
  std::ranges::transform(landed.host<float>(), to.host<uint16_t>().begin(), to_bf16);
}

void ShardGatherer::collect_tile(const Piece& piece, const Tile& tile, MeshCoordinate keeper,
                                 int writer) const {
  const Span rows = piece.rows.within(tile.rows);
  if (rows.empty()) return;
  const ParamTable& table = params_.table();
  const Param param = piece.layout->param;
  const BucketLayout& bucket = table.buckets()[table.position(param).bucket];
  const int64_t width = tile.columns.size();
  const int64_t first =
      table.position(param).span.first + (tile.stored_row + rows.first - tile.rows.first) * width;
  const LocalShard passing{passing_.as(type_of(param, piece.role), rows.size() * width), first};
  const Role role = stored_role(bucket, piece.role);

  const int self = host_.rank();
  for (Span rest = passing.span(); !rest.empty();) {
    Span part = rest;
    if (snapshot_ || params_.sharded(role)) {
      keeper.data.index = int(rest.first / (bucket.size / keeper.data.count));
      part = rest.within(bucket.part(keeper.data));
    }
    rest.first = part.end;
    if (self == keeper.rank()) {
      const LocalShard& kept =
          snapshot_ ? snapshot_->of(param, role) : (*params_.bucket_of(param))[role];
      download(kept.at(part), passing.at(part));
    }
    // It travels over the connections that the group has, or each writer would need one to every
    // rank.
    for (int from = keeper.rank(), to = 0; from != writer; from = to) {
      to = next_hop(from, writer, host_.size());
      if (self == from) host_.run(collective::SendRecv{.out = passing.at(part), .to = to});
      if (self == to) host_.run(collective::SendRecv{.in = passing.at(part), .from = from});
    }
  }

  if (self != writer) return;
  const DType type = passing.values.type();
  const int64_t stride = table[param].shape.columns();
  const int64_t corner = (rows.first - piece.rows.first) * stride + tile.columns.first;
  Strided{passing.values.host<char>().data(), width, {rows.size(), width}, type}.copy_to(
      collected_.host<char>().data() + corner * size_of(type), stride);
}

void ShardGatherer::emit(const Piece& piece, const ByteSink& sink) {
  const Shape shape = params_.table()[piece.layout->param].shape;
  const DType type = type_of(piece.layout->param, piece.role);
  const std::span<char> rows =
      collected_.as(type, piece.rows.size() * shape.columns()).host<char>();
  if (!piece.layout->transposed) return sink(as_chars(rows));

  band_.resize(piece.columns.size() * shape.rows() * size_of(type));
  Strided{rows.data() + piece.columns.first * size_of(type),
          shape.columns(),
          {piece.rows.size(), piece.columns.size()},
          type}
      .transpose_to(band_.data() + piece.rows.first * size_of(type), shape.rows());
  if (piece.rows.end == shape.rows()) sink(band_);
}

}  // namespace megalith
