// The parts of a LazyTensor that are computed and not read from a file.
#include <cstring>
#include <numeric>

#include "checkpoint/reshard/lazy_tensor.h"

namespace megalith {

void LazyTensor::Region::shift(int64_t down, int64_t across) {
  rows = {rows.first + down, rows.end + down};
  columns = {columns.first + across, columns.end + across};
  row_origin += down;
  column_origin += across;
}

void LazyTensor::Region::transpose() {
  std::swap(rows, columns);
  std::swap(row_origin, column_origin);
}

LazyTensor::LazyTensor(Shape shape, OpenFourBit open) : shape_(shape) {
  quantized_.push_back({{{0, shape.rows()}, {0, shape.columns()}},
                        std::make_shared<const OpenFourBit>(std::move(open))});
}

// `to` is the dense rectangle of those rows and columns.
void LazyTensor::Quantized::write_to(float* to, Span some_rows, Span some_columns) const {
  Region own{rows.within(some_rows), columns.within(some_columns)};
  if (own.rows.empty() || own.columns.empty()) return;
  int64_t down = some_columns.size(), across = 1;
  to += (own.rows.first - some_rows.first) * down + own.columns.first - some_columns.first;
  own.shift(-row_origin, -column_origin);
  if (is_transposed) {
    own.transpose();
    std::swap(down, across);
  }
  const FourBitTensor tensor = (*open)();
  for (int64_t i = 0; i < own.rows.size(); ++i)
    tensor.dequantize(own.rows.first + i, own.columns, to + i * down, across);
}

LazyTensor::LazyTensor(Shape shape, DType type, Compute compute) : shape_(shape) {
  computed_.push_back({{{0, shape.rows()}, {0, shape.columns()}},
                       type,
                       std::make_shared<const Compute>(std::move(compute))});
}

std::optional<LazyTensor::Patch> LazyTensor::Computed::patch_of(Span some_rows,
                                                                Span some_columns) const {
  const Region wanted{rows.within(some_rows), columns.within(some_columns)};
  if (wanted.rows.empty() || wanted.columns.empty()) return std::nullopt;
  Region own = wanted;
  own.shift(-row_origin, -column_origin);
  if (is_transposed) own.transpose();
  const int64_t width = own.columns.size();
  const auto values = std::make_shared<std::vector<float>>(own.rows.size() * width);
  (*compute)(own.rows, own.columns, values->data());
  return Patch{.rows = wanted.rows,
               .columns = wanted.columns,
               .data = reinterpret_cast<const char*>(values->data()),
               .row_stride = is_transposed ? 1 : width,
               .column_stride = is_transposed ? width : 1,
               .type = DType::kF32,
               .computed = values};
}

LazyTensor LazyTensor::halves_in_turn() const {
  return {shape_, type(), [whole = *this](Span rows, Span columns, float* to) {
            for (const int64_t half : {0, 1}) {
              const Span own{(rows.first + 1 - half) / 2, (rows.end + 1 - half) / 2};
              const int64_t start = half * whole.shape_.rows() / 2, width = columns.size();
              std::vector<float> values(own.size() * width);
              whole.read_rectangle({start + own.first, start + own.end}, columns, values.data());
              for (int64_t i = 0; i < own.size(); ++i)
                std::copy_n(&values[i * width], width,
                            to + (2 * (own.first + i) + half - rows.first) * width);
            }
          }};
}

LazyTensor LazyTensor::even_then_odd() const {
  const auto every_other = [&](int64_t parity) {
    return LazyTensor(
        shape_.with_rows(shape_.rows() / 2), type(),
        [whole = *this, parity](Span rows, Span columns, float* to) {
          const int64_t width = columns.size();
          std::vector<float> values(2 * rows.size() * width);
          whole.read_rectangle({2 * rows.first, 2 * rows.end}, columns, values.data());
          for (int64_t i = 0; i < rows.size(); ++i)
            std::copy_n(&values[(2 * i + parity) * width], width, to + i * width);
        });
  };
  return stacked(std::array{every_other(0), every_other(1)});
}

void LazyTensor::read_four_bit(Span rows, Span columns, char* to) const {
  MEGALITH_CHECK(patches_.empty() && products_.empty());
  for (const Quantized& part : quantized_) {
    MEGALITH_CHECK(!part.is_transposed && part.column_origin == 0);
    const Span own = part.rows.within(rows);
    if (own.empty()) continue;
    const FourBitTensor tensor = (*part.open)();
    const int64_t bytes = FourBitRow{columns.size(), tensor.format.double_quant}.bytes();
    for (int64_t row = own.first; row < own.end; ++row)
      tensor.write_row(row - part.row_origin, columns, to + (row - rows.first) * bytes);
  }
}

std::vector<float> LazyTensor::floats() const {
  std::vector<float> values(shape_.size());
  char* next = reinterpret_cast<char*>(values.data());
  stream(DType::kF32, [&](std::string_view bytes) { next = std::ranges::copy(bytes, next).out; });
  return values;
}

LazyTensor LazyTensor::mean_rows(int64_t count) const {
  const int64_t width = shape_.columns();
  std::vector<double> sums(width);
  stream(DType::kF32, [&](std::string_view whole_rows) {
    for (size_t i = 0; i < whole_rows.size() / sizeof(float); ++i) {
      float value = 0;
      std::memcpy(&value, &whole_rows[i * sizeof value], sizeof value);
      sums[i % width] += value / double(shape_.rows());
    }
  });
  const auto mean = std::make_shared<const std::vector<float>>(sums.begin(), sums.end());
  LazyTensor rows({count, width});
  rows.patches_.push_back({.rows = {0, count},
                           .columns = {0, width},
                           .data = reinterpret_cast<const char*>(mean->data()),
                           .row_stride = 0,
                           .column_stride = 1,
                           .type = DType::kF32,
                           .computed = mean});
  return rows;
}

void LazyTensor::add_product(int64_t row, const LazyTensor& left, const LazyTensor& right,
                             float scale) {
  MEGALITH_CHECK(left.shape_.columns() == right.shape_.rows() &&
                 right.shape_.columns() == shape_.columns());
  std::vector<float> by_row = left.floats();
  for (float& value : by_row) value *= scale;
  products_.push_back({{{row, row + left.shape_.rows()}, {0, shape_.columns()}, row},
                       left.shape_.columns(),
                       std::make_shared<const std::vector<float>>(std::move(by_row)),
                       std::make_shared<const std::vector<float>>(right.transposed().floats())});
}

// `to` is the dense rectangle of those rows and columns.
void LazyTensor::Product::add_to(float* to, Span some_rows, Span some_columns) const {
  const Span own_rows = rows.within(some_rows), own_columns = columns.within(some_columns);
  for (int64_t i = own_rows.first; i < own_rows.end; ++i) {
    const float* left = by_row->data() + (i - row_origin) * depth;
    float* line = to + (i - some_rows.first) * some_columns.size();
    for (int64_t j = own_columns.first; j < own_columns.end; ++j) {
      const float* right = by_column->data() + (j - column_origin) * depth;
      line[j - some_columns.first] += std::transform_reduce(left, left + depth, right, 0.0F);
    }
  }
}

}  // namespace megalith
