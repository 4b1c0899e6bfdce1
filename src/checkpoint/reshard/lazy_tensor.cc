#include "checkpoint/reshard/lazy_tensor.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "checkpoint/reshard/rectangles.h"

namespace megalith {
namespace {

constexpr int64_t kBand = 1 << 20;  // Elements.
// Strides of 0 let a few bytes pass for a tensor of any size.
constexpr int64_t kMaxRepeated = 1 << 16;

float load(const char* from, DType type) {
  if (type == DType::kF32) {
    float value;
    std::memcpy(&value, from, 4);
    return value;
  }
  uint16_t bits;
  std::memcpy(&bits, from, 2);
  return type == DType::kBF16 ? from_bf16(bits) : from_f16(bits);
}

void store(float value, char* to, DType type) {
  if (type == DType::kF32) return void(std::memcpy(to, &value, 4));
  const uint16_t bits = type == DType::kBF16 ? to_bf16(value) : to_f16(value);
  std::memcpy(to, &bits, 2);
}

Span shifted(Span span, int64_t by) { return {span.first + by, span.end + by}; }

// action(rows), for bands of about `elements`.
template <typename Action>
void for_bands(Shape shape, int64_t elements, const Action& action) {
  if (shape.size() == 0) return;
  const int64_t step = elements / shape.columns() + 1;
  for (int64_t row = 0; row < shape.rows(); row += step) {
    action(Span{row, std::min(row + step, shape.rows())});
  }
}

std::string read_rows(const LazyTensor& tensor, Span rows) {
  const int64_t columns = tensor.shape().columns();
  std::string bytes(rows.size() * columns * size_of(tensor.type()), '\0');
  tensor.read(rows, {0, columns}, bytes.data());
  return bytes;
}

}  // namespace

const char* LazyTensor::Patch::at(int64_t row, int64_t column) const {
  return data + ((row - rows.first) * row_stride + (column - columns.first) * column_stride) *
                    size_of(type);
}

std::optional<LazyTensor::Patch> LazyTensor::Patch::within(Span some_rows,
                                                           Span some_columns) const {
  some_rows = rows.within(some_rows);
  some_columns = columns.within(some_columns);
  if (some_rows.empty() || some_columns.empty()) return std::nullopt;
  Patch part = *this;
  part.data = at(some_rows.first, some_columns.first);
  part.rows = some_rows;
  part.columns = some_columns;
  return part;
}

void LazyTensor::Patch::copy_to(char* to, int64_t to_stride, DType to_type) const {
  const bool same_bits = type == to_type && !adds;
  if (same_bits && column_stride == 1) {
    return Strided{data, row_stride, {rows.size(), columns.size()}, type}.copy_to(to, to_stride);
  }
  if (same_bits && row_stride == 1) {
    return Strided{data, column_stride, {columns.size(), rows.size()}, type}.transpose_to(
        to, to_stride);
  }
  for (int64_t i = 0; i < rows.size(); ++i) {
    for (int64_t j = 0; j < columns.size(); ++j) {
      char* target = to + (i * to_stride + j) * size_of(to_type);
      const float value = load(at(rows.first + i, columns.first + j), type);
      store(adds ? load(target, to_type) + value : value, target, to_type);
    }
  }
}

// With a margin, because the kernel maps a page's neighbours along with it.
void LazyTensor::Patch::evict() const {
  if (!file) return;
  constexpr int64_t kMargin = 1 << 21;
  const std::string_view all = file->bytes();
  const int64_t first = std::max<int64_t>(0, data - all.data() - kMargin);
  const int64_t end = at(rows.end - 1, columns.end - 1) - all.data() + kMargin;
  file->evict(all.substr(first, end - first));
}

LazyTensor::LazyTensor(const StoredTensor& stored, const std::string& label) {
  const std::vector<int64_t>& sizes = stored.shape;
  if (!stored.type)
    not_loaded("{} has the type {:.40}; use weights in F32, BF16 or F16", label, stored.type_name);
  if (sizes.size() != 1 && sizes.size() != 2) {
    not_loaded(
        "{} is [{}], and the model has no place for that; use the config that came with the "
        "weights",
        label, fmt::join(sizes, ", "));
  }
  shape_ = sizes.size() == 1 ? Shape(sizes[0]) : Shape(sizes[0], sizes[1]);
  if (shape_.size() == 0) return;
  if (shape_.size() > std::ssize(stored.bytes) / size_of(*stored.type) + kMaxRepeated) {
    not_loaded("{} is {}, and only {} bytes are stored for it; save it again after .contiguous()",
               label, shape_.str(), stored.bytes.size());
  }
  const bool dense = stored.strides.empty();
  patches_.push_back(
      {.rows = {0, shape_.rows()},
       .columns = {0, shape_.columns()},
       .data = stored.bytes.data(),
       .row_stride = dense || shape_.rows() == 1 ? shape_.columns() : stored.strides[0],
       .column_stride = dense || shape_.columns() == 1 ? 1 : stored.strides[1],
       .type = *stored.type,
       .file = stored.file});
}

LazyTensor LazyTensor::ones(Shape shape) {
  static constexpr float kOne = 1;
  LazyTensor ones(shape);
  ones.patches_.push_back({{0, shape.rows()},
                           {0, shape.columns()},
                           reinterpret_cast<const char*>(&kOne),
                           /*row_stride=*/0,
                           /*column_stride=*/0,
                           DType::kF32});
  return ones;
}

LazyTensor LazyTensor::stacked(std::span<const LazyTensor> parts) {
  LazyTensor whole(parts.empty() ? Shape(0) : parts[0].shape_.with_rows(0));
  for (const LazyTensor& part : parts) {
    const int64_t row = whole.shape_.rows();
    if (row + part.shape_.rows() > 1LL << 53) refuse("a tensor's shards are absurdly large");
    whole.shape_ = whole.shape_.with_rows(row + part.shape_.rows());
    whole.place(part, row);
  }
  return whole;
}

DType LazyTensor::type() const {
  if (!products_.empty() || !quantized_.empty() || (patches_.empty() && computed_.empty()))
    return DType::kF32;
  const DType first = patches_.empty() ? computed_[0].type : patches_[0].type;
  const auto is_plain = [&](const Patch& patch) { return patch.type == first && !patch.adds; };
  const bool are_alike =
      std::ranges::all_of(patches_, is_plain) &&
      std::ranges::count(computed_, first, &Computed::type) == std::ssize(computed_);
  return are_alike ? first : DType::kF32;
}

void LazyTensor::place(const LazyTensor& part, int64_t row, int64_t column) {
  MEGALITH_CHECK(row + part.shape_.rows() <= shape_.rows() &&
                 column + part.shape_.columns() <= shape_.columns());
  for (Patch patch : part.patches_) {
    patch.rows = shifted(patch.rows, row);
    patch.columns = shifted(patch.columns, column);
    patches_.push_back(std::move(patch));
  }
  for (const Quantized& each : part.quantized_) quantized_.emplace_back(each).shift(row, column);
  for (const Computed& each : part.computed_) computed_.emplace_back(each).shift(row, column);
  for (const Product& each : part.products_) products_.emplace_back(each).shift(row, column);
}

void LazyTensor::add(const LazyTensor& term) {
  MEGALITH_CHECK(term.shape_ == shape_);
  for (const Patch& patch : term.patches_) patches_.emplace_back(patch).adds = true;
}

void LazyTensor::scatter(const LazyTensor& part, std::span<const NamedTensor::Run> runs) {
  int64_t row = 0;
  for (const auto [first, count] : runs) {
    place(part.rows({row, row + count}), first);
    row += count;
  }
}

LazyTensor LazyTensor::gather(std::span<const NamedTensor::Run> runs) const {
  std::vector<LazyTensor> parts;
  for (const auto [first, count] : runs) parts.push_back(rows({first, first + count}));
  return stacked(parts);
}

LazyTensor LazyTensor::rows(Span rows) const {
  MEGALITH_CHECK(rows.first >= 0 && rows.size() >= 0 && rows.end <= shape_.rows());
  LazyTensor some(shape_.with_rows(rows.size()));
  for (const Patch& patch : patches_) {
    if (auto part = patch.within(rows, patch.columns)) {
      part->rows = shifted(part->rows, -rows.first);
      some.patches_.push_back(std::move(*part));
    }
  }
  const auto keep = [&](const auto& regions, auto& kept) {
    for (auto region : regions) {
      region.rows = region.rows.within(rows);
      if (!region.rows.empty()) kept.emplace_back(region).shift(-rows.first, 0);
    }
  };
  keep(quantized_, some.quantized_);
  keep(computed_, some.computed_);
  keep(products_, some.products_);
  return some;
}

LazyTensor LazyTensor::transposed() const {
  LazyTensor other = *this;
  other.shape_ = {shape_.columns(), shape_.rows()};
  for (Patch& patch : other.patches_) {
    std::swap(patch.rows, patch.columns);
    std::swap(patch.row_stride, patch.column_stride);
  }
  const auto turn = [](auto& parts) {
    for (auto& part : parts) {
      part.transpose();
      part.is_transposed = !part.is_transposed;
    }
  };
  turn(other.quantized_);
  turn(other.computed_);
  for (Product& product : other.products_) {
    product.transpose();
    std::swap(product.by_row, product.by_column);
  }
  return other;
}

// A patch of the vector becomes the end of a row, some whole rows and the start of another.
LazyTensor LazyTensor::folded(Shape shape) const {
  MEGALITH_CHECK(shape_.rank() == 1 && shape.size() == shape_.size());
  const int64_t width = shape.columns();
  LazyTensor matrix(shape);
  for (const Patch& flat : patches_) {
    for (int64_t at = flat.rows.first; at < flat.rows.end;) {
      const int64_t row = at / width, column = at % width, left = flat.rows.end - at;
      Patch& patch = matrix.patches_.emplace_back(flat);
      patch.data = flat.at(at, 0);
      patch.rows = {row, row + (column == 0 ? std::max<int64_t>(1, left / width) : 1)};
      patch.columns = {column, std::min(width, column + left)};
      patch.column_stride = flat.row_stride;
      patch.row_stride = patch.rows.size() == 1 ? width : flat.row_stride * width;
      at += patch.rows.size() * patch.columns.size();
    }
  }
  return matrix;
}

std::string_view LazyTensor::as_stored() const {
  if (patches_.empty() || !products_.empty() || !quantized_.empty() || !computed_.empty())
    return {};
  const Patch& first = patches_[0];
  const int64_t size = size_of(first.type), width = shape_.columns();
  const auto origin = [&](const Patch& patch) {
    return uintptr_t(patch.data) - (patch.rows.first * width + patch.columns.first) * size;
  };
  const auto in_place = [&](const Patch& patch) {
    return patch.file && patch.file == first.file && patch.type == first.type && !patch.adds &&
           patch.row_stride == width && patch.column_stride == 1 && origin(patch) == origin(first);
  };
  if (!std::ranges::all_of(patches_, in_place) || origin(first) % size != 0) return {};
  return {first.at(0, 0), size_t(shape_.size() * size)};
}

void LazyTensor::read(Span rows, Span columns, char* to) const {
  const DType to_type = type();
  const auto copy = [&](const Patch& part) {
    const int64_t corner =
        (part.rows.first - rows.first) * columns.size() + part.columns.first - columns.first;
    part.copy_to(to + corner * size_of(to_type), columns.size(), to_type);
    part.evict();
  };
  for (const Computed& region : computed_) {
    if (const auto part = region.patch_of(rows, columns)) copy(*part);
  }
  for (const Patch& patch : patches_) {
    // In the file's own order, so that each band is a short stretch of it.
    const bool by_rows = patch.row_stride >= patch.column_stride;
    const Span major = by_rows ? rows.within(patch.rows) : columns.within(patch.columns);
    const int64_t step = kBand / std::max({patch.row_stride, patch.column_stride, int64_t{1}}) + 1;
    for (int64_t at = major.first; at < major.end; at += step) {
      const Span band = major.within({at, at + step});
      const auto part = by_rows ? patch.within(band, columns) : patch.within(rows, band);
      if (!part) break;
      copy(*part);
    }
  }
  for (const Quantized& part : quantized_)
    part.write_to(reinterpret_cast<float*>(to), rows, columns);
  for (const Product& product : products_)
    product.add_to(reinterpret_cast<float*>(to), rows, columns);
}

void LazyTensor::stream(DType to_type, const ByteSink& sink) const {
  const DType own = type();
  // A band of a transposed matrix takes a little from every page, so those bands are few and large.
  const bool across = std::ranges::any_of(
      patches_, [](const Patch& patch) { return patch.column_stride > patch.row_stride; });
  for_bands(shape_, across ? 16 * kBand : kBand, [&](Span rows) {
    const std::string bytes = read_rows(*this, rows);
    if (own == to_type) return sink(bytes);
    const int64_t count = rows.size() * shape_.columns();
    std::string converted(count * size_of(to_type), '\0');
    for (int64_t i = 0; i < count; ++i) {
      store(load(&bytes[i * size_of(own)], own), &converted[i * size_of(to_type)], to_type);
    }
    sink(converted);
  });
}

void LazyTensor::read_rectangle(Span rows, Span columns, float* to) const {
  const DType own = type();
  const int64_t count = rows.size() * columns.size();
  std::string bytes(count * size_of(own), '\0');
  read(rows, columns, bytes.data());
  // Nearly all weights are bf16, and this loop is vectorised.
  for (int64_t i = 0; own == DType::kBF16 && i < count; ++i)
    to[i] = load(&bytes[2 * i], DType::kBF16);
  for (int64_t i = 0; own != DType::kBF16 && i < count; ++i)
    to[i] = load(&bytes[i * size_of(own)], own);
}

double distance(const LazyTensor& a, const LazyTensor& b) {
  if (a.shape() != b.shape()) return INFINITY;
  const DType a_type = a.type(), b_type = b.type();
  bool same = a_type == b_type;
  for_bands(a.shape(), kBand,
            [&](Span rows) { same = same && read_rows(a, rows) == read_rows(b, rows); });
  if (same) return 0;

  double apart = 0, length = 0;
  for_bands(a.shape(), kBand, [&](Span rows) {
    const std::string a_bytes = read_rows(a, rows), b_bytes = read_rows(b, rows);
    for (int64_t i = 0; i < rows.size() * a.shape().columns(); ++i) {
      const double x = load(&a_bytes[i * size_of(a_type)], a_type);
      const double y = load(&b_bytes[i * size_of(b_type)], b_type);
      apart += (x - y) * (x - y);
      length += x * x;
    }
  });
  const double ratio = apart == 0 ? 0 : std::sqrt(apart / length);
  return std::isnan(ratio) ? INFINITY : ratio;
}

}  // namespace megalith
