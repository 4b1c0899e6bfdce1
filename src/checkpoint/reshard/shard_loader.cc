#include "checkpoint/reshard/shard_loader.h"

namespace megalith {

TensorShardLoader::TensorShardLoader(const ParamStore& params)
    : table_(params.table()),
      initializer_(params),
      scope_(params.workspace().host),
      staging_(params.workspace().host.take(DType::kF32, ParamInitializer::kPiece)) {}

void TensorShardLoader::operator()(const LazyTensor& values, Param param, Role role) const {
  const DType type = values.type();
  initializer_.fill(param, role, {0, values.shape().rows()}, [&](Span rows, Span columns) {
    if (table_[param].type == DType::k4Bit) {
      const Tensor staged =
          staging_.as(DType::k4Bit, table_.shape_in_memory(param).with_rows(rows.size()));
      values.read_four_bit(rows, columns, staged.host<char>().data());
      return staged;
    }
    const Tensor staged = staging_.as(type, {rows.size(), columns.size()});
    values.read(rows, columns, staged.host<char>().data());
    return staged;
  });
}

}  // namespace megalith
