#include "checkpoint/reshard/shard_gatherer.h"

#include "checkpoint/reshard/rectangles.h"
#include "comm/topology.h"
#include "params/initializer.h"

namespace megalith {
namespace {

constexpr int64_t kPiece = ParamInitializer::kPiece;

// A vector that alternates is rearranged as a matrix of one column.
bool is_rearranged(const NamedTensor& layout) { return layout.transposed || layout.alternates; }

// In each line of `width` elements, takes elements from the two halves in turn.
std::string alternated(std::string_view lines, int64_t width, int64_t size) {
  std::string result;
  for (int64_t line = 0; line < std::ssize(lines); line += width * size) {
    for (int64_t i = 0; i < width; ++i)
      result += lines.substr(line + (i % 2 * width / 2 + i / 2) * size, size);
  }
  return result;
}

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
  // Rows of a transposed tensor in the file are our columns, so each band reads a whole matrix.
  const int64_t matrices = is_rearranged(layout) ? layout.matrices() : 1;
  const int64_t band =
      layout.transposed ? 16 * kPiece * matrices / shape.rows() + 1 : shape.columns();
  std::vector<Piece> pieces;
  for (Partition matrix{0, int(matrices)}; matrix.index < matrix.count; ++matrix.index) {
    for (int64_t column = 0; column < shape.columns(); column += band) {
      for (const auto [first, count] : layout.runs) {
        const Span rows = Span{first, first + count}.part(matrix);
        for (int64_t row = rows.first; row < rows.end; row += most) {
          pieces.push_back({&layout,
                            role,
                            rows.within({row, row + most}),
                            {column, std::min(column + band, shape.columns())}});
        }
      }
    }
  }
  return pieces;
}

void ShardGatherer::collect(const Piece& piece, int writer) {
  const ParamTable& table = params_.table();
  const Param param = piece.layout->param;
  // If several ranks hold a replica, the one nearest to the writer sends it.
  const ParamSpec& spec = table[param];
  const Layout& layout = mesh_.layout();
  int keeper = layout.moved(writer, Axis::kStage, layout.stage_of(spec.unit));
  const int64_t share = spec.shape.rows() / (spec.experts > 0 ? layout.expert : 1);
  for (int64_t index = piece.rows.first / share; index * share < piece.rows.end; ++index) {
    if (spec.experts > 0) keeper = layout.moved(keeper, Axis::kExpert, index);
    const bool is_sharded = spec.shard_dim != ShardDim::kNone;
    for (int shard = 0; shard < (is_sharded ? layout.tensor : 1); ++shard) {
      if (is_sharded) keeper = layout.moved(keeper, Axis::kTensor, shard);
      const MeshCoordinate place = layout.place_of(keeper);
      for (const Tile& tile : spec.tiles(place.tensor, place.expert))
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

void ShardGatherer::collect_tile(const Piece& piece, const Tile& tile, int keeper,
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
      Partition replica = table.replica_of(bucket);
      replica.index = int(rest.first / (bucket.size / replica.count));
      keeper = mesh_.layout().moved(
          keeper, bucket.of_experts ? Axis::kExpertReplica : Axis::kReplica, replica.index);
      part = rest.within(bucket.part(replica));
    }
    rest.first = part.end;
    if (self == keeper) {
      const LocalShard& kept =
          snapshot_ ? snapshot_->of(param, role) : (*params_.bucket_of(param))[role];
      download(kept.at(part), passing.at(part));
    }
    // It travels over the connections that the group has, or each writer would need one to every
    // rank.
    for (int from = keeper, to = 0; from != writer; from = to) {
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

// Only adapters lie so, and they are small enough to be held whole.
void ShardGatherer::emit_by_expert(const Piece& piece, std::string_view values,
                                   const ByteSink& sink) {
  const NamedTensor& layout = *piece.layout;
  const Shape shape = params_.table()[layout.param].shape;
  const int64_t height = shape.rows() / layout.experts,
                size = size_of(type_of(layout.param, piece.role));
  band_.resize(shape.size() * size);
  for (int64_t row = piece.rows.first; row < piece.rows.end; ++row) {
    const int64_t own = row % height,
                  line = layout.alternates ? 2 * own % height + 2 * own / height : own;
    for (int64_t column = 0; column < shape.columns(); ++column, values.remove_prefix(size))
      values.copy(
          &band_[((line * shape.columns() + column) * layout.experts + row / height) * size], size);
  }
  if (piece.rows.end == shape.rows()) sink(band_);
}

void ShardGatherer::emit(const Piece& piece, const ByteSink& sink) {
  const Shape shape = params_.table()[piece.layout->param].shape;
  const DType type = type_of(piece.layout->param, piece.role);
  const std::span<char> rows =
      collected_.as(type, piece.rows.size() * shape.columns()).host<char>();
  if (piece.layout->experts_vary_fastest) return emit_by_expert(piece, as_chars(rows), sink);
  if (!is_rearranged(*piece.layout)) return sink(as_chars(rows));

  const int64_t height = shape.rows() / piece.layout->matrices();
  band_.resize(piece.columns.size() * height * size_of(type));
  Strided{rows.data() + piece.columns.first * size_of(type),
          shape.columns(),
          {piece.rows.size(), piece.columns.size()},
          type}
      .transpose_to(band_.data() + piece.rows.first % height * size_of(type), height);
  if (piece.rows.end % height != 0) return;
  piece.layout->alternates ? sink(alternated(band_, height, size_of(type))) : sink(band_);
}

}  // namespace megalith
