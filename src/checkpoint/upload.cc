#include "checkpoint/upload.h"

#include "checkpoint/rectangles.h"

namespace megalith {

Upload::Upload(const ParamStore& params)
    : table_(params.table()),
      filling_(params),
      scope_(params.workspace().host),
      staging_(params.workspace().host.take(DType::kF32, Filling::kPiece)) {}

void Upload::operator()(const StoredTensor& stored, const NamedTensor& layout, Role role) const {
  const DType type = stored.type.value();
  const int64_t stride = layout.shape(table_).columns();
  const auto at = [&](int64_t row, int64_t column) {
    return stored.bytes.data() + (row * stride + column) * size_of(type);
  };
  int64_t run_in_file = 0;
  for (const NamedTensor::Run run : layout.runs) {
    filling_.fill(layout.param, role, {run.first, run.first + run.count},
                  [&](Span rows, Span columns) {
                    const Tensor staged = staging_.as(type, {rows.size(), columns.size()});
                    char* to = staged.host<char>().data();
                    const int64_t row = run_in_file + rows.first - run.first;
                    if (layout.transposed) {
                      Strided{at(columns.first, row), stride, {columns.size(), rows.size()}, type}
                          .transpose_to(to, columns.size());
                    } else {
                      Strided{at(row, columns.first), stride, staged.shape(), type}.copy_to(
                          to, columns.size());
                      stored.file->evict({at(row, 0), at(row + rows.size(), 0)});
                    }
                    return staged;
                  });
    run_in_file += run.count;
  }
  stored.file->evict(stored.bytes);
}

}  // namespace megalith
