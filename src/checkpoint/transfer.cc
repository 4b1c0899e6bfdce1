#include "checkpoint/transfer.h"

#include <cstring>

namespace megalith {
namespace {

constexpr int64_t kPiece = 1 << 20;  // Elements. No valid spec has a longer row.

// to[j][i] = from[i][j] for from: [rows, columns]. Strides are in elements.
template <int kBytes>
void transpose(const char* from, int64_t from_stride, Shape shape, char* to, int64_t to_stride) {
  constexpr int64_t kBand = 16;
  for (int64_t band = 0; band < shape.rows(); band += kBand) {
    for (int64_t j = 0; j < shape.columns(); ++j) {
      for (int64_t i = band; i < std::min(shape.rows(), band + kBand); ++i) {
        std::memcpy(to + (j * to_stride + i) * kBytes, from + (i * from_stride + j) * kBytes,
                    kBytes);
      }
    }
  }
}

auto transposer(DType type) { return size_of(type) == 4 ? transpose<4> : transpose<2>; }

// visit(first, count) over a run, in as many rows of `columns` as a piece holds.
template <typename Visit>
void for_each_piece(NamedTensor::Run run, int64_t columns, const Visit& visit) {
  for (int64_t done = 0; done < run.count; done += kPiece / columns) {
    visit(run.first + done, std::min(kPiece / columns, run.count - done));
  }
}

}  // namespace

Transfer::Transfer(Workspace& workspace)
    : queue_(workspace.queue()),
      device_scope_(workspace.scratch),
      host_scope_(workspace.host),
      device_(workspace.scratch.take(DType::kF32, kPiece)),
      host_(workspace.host.take(DType::kF32, kPiece)) {}

void Transfer::send(ConstTensor staged, Tensor to) {
  const bool converts = staged.type() != to.type();
  const Tensor landed = converts ? device_.as(staged.type(), staged.shape()) : to;
  queue_.run(op::Copy{staged, landed});
  if (converts) queue_.run(op::Cast{landed, to});
  queue_.wait();
}

ConstTensor Transfer::fetch(ConstTensor from) {
  const Tensor staged = host_.as(from.type(), from.shape());
  queue_.run(op::Copy{from, staged});
  queue_.wait();
  return staged;
}

void Transfer::upload(const StoredTensor& stored, const NamedTensor& layout, Tensor param) {
  const DType type = stored.type.value();
  const int64_t columns = param.columns();
  std::string_view unread = stored.bytes;
  for (const NamedTensor::Run run : layout.runs) {
    for_each_piece(run, columns, [&](int64_t first, int64_t count) {
      const Tensor staged = host_.as(type, param.shape().with_rows(count));
      if (layout.transposed) {
        transposer(type)(stored.bytes.data() + first * size_of(type), param.rows(),
                         {columns, count}, staged.host<char>().data(), columns);
      } else {
        std::memcpy(staged.host<char>().data(), unread.data(), staged.bytes());
        stored.file->evict(unread.substr(0, staged.bytes()));
        unread.remove_prefix(staged.bytes());
      }
      send(staged, param.slice(first, count));
    });
  }
  stored.file->evict(stored.bytes);
}

void Transfer::download(ConstTensor param, const NamedTensor& layout, const ByteSink& sink) {
  if (!layout.transposed) {
    for (const NamedTensor::Run run : layout.runs) {
      for_each_piece(run, param.columns(), [&](int64_t first, int64_t count) {
        sink(as_chars(fetch(param.slice(first, count)).host<char>()));
      });
    }
    return;
  }
  // A band of the file's rows is a band of our columns, so each band reads the whole matrix.
  const int64_t size = size_of(param.type()), rows = param.rows(), band = 16 * kPiece / rows + 1;
  std::string bytes;
  for (int64_t column = 0; column < param.columns(); column += band) {
    const int64_t columns = std::min(band, param.columns() - column);
    bytes.resize(columns * rows * size);
    for_each_piece({0, rows}, param.columns(), [&](int64_t first, int64_t count) {
      transposer(param.type())(fetch(param.slice(first, count)).host<char>().data() + column * size,
                               param.columns(), {count, columns}, bytes.data() + first * size,
                               rows);
    });
    sink(bytes);
  }
}

}  // namespace megalith
