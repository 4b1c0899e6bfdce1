// A lazily read vector or matrix, made of rectangular patches of mapped files. Joining shards,
// reordering rows and transposing only rearrange the patches. No bytes are touched until it is
// read.
#pragma once

#include "checkpoint/hf/names.h"
#include "formats/stored_tensor.h"
#include "params/four_bit_tensor.h"

namespace megalith {

template <typename... Args>
[[noreturn]] void not_loaded(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(Status::kRefused, cause::kCheckpointNotLoaded, format,
              fmt::make_format_args(args...));
}

class LazyTensor {
 public:
  LazyTensor() = default;
  explicit LazyTensor(Shape shape) : shape_(shape) {}  // With no patches yet.
  // Refuses a tensor that cannot be a weight. `label` names it in the message.
  LazyTensor(const StoredTensor& stored, const std::string& label);
  // A 4-bit matrix, which reads as its dequantised values. Each read calls `open`.
  using OpenFourBit = std::function<FourBitTensor()>;
  LazyTensor(Shape shape, OpenFourBit open);
  // A tensor whose rectangles `compute` writes densely. They are then rounded to `type`.
  using Compute = std::function<void(Span rows, Span columns, float* to)>;
  LazyTensor(Shape shape, DType type, Compute compute);
  static LazyTensor ones(Shape shape);
  // Returns `count` rows that each hold the mean of this tensor's rows.
  LazyTensor mean_rows(int64_t count) const;
  static LazyTensor stacked(std::span<const LazyTensor> parts);  // Concatenates the rows.

  const Shape& shape() const { return shape_; }
  DType type() const;  // That of the patches, or fp32 if they differ, are summed or are quantised.
  bool is_quantized() const { return !quantized_.empty(); }  // In any part.

  void place(const LazyTensor& part, int64_t row, int64_t column = 0);
  void add(const LazyTensor& term);
  // Adds scale · left · right to the rows from `row` on. The two low-rank factors are read now.
  void add_product(int64_t row, const LazyTensor& left, const LazyTensor& right, float scale);
  // Places consecutive rows of `part` at the row ranges `runs`. gather() is its inverse.
  void scatter(const LazyTensor& part, std::span<const NamedTensor::Run> runs);
  LazyTensor gather(std::span<const NamedTensor::Run> runs) const;

  LazyTensor rows(Span rows) const;
  LazyTensor transposed() const;
  // Takes rows from the two halves in turn. even_then_odd() is its inverse.
  LazyTensor halves_in_turn() const;
  LazyTensor even_then_odd() const;
  LazyTensor folded(Shape shape) const;  // Reshapes a vector into a matrix.

  bool is_zero() const {  // It reads the whole tensor into memory.
    return std::ranges::all_of(floats(), [](float value) { return value == 0; });
  }

  // Its bytes in type(), if they lie in one file just as they would in memory. Else empty.
  std::string_view as_stored() const;

  // These two leave none of the files' pages in the resident set.
  void read(Span rows, Span columns, char* to) const;   // Writes them densely, in type().
  void stream(DType type, const ByteSink& sink) const;  // Sends all of it, in bounded pieces.
  void read_floats(Span rows, float* to) const { read_rectangle(rows, {0, shape_.columns()}, to); }
  // Writes each row as a FourBitRow. All of the tensor must be quantised.
  void read_four_bit(Span rows, Span columns, char* to) const;

 private:
  using Floats = std::shared_ptr<const std::vector<float>>;

  struct Patch {
    Span rows, columns;
    const char* data;  // Of its first element.
    int64_t row_stride, column_stride;
    DType type;
    bool adds = false;  // Whether it adds to earlier patches, or overwrites them.
    std::shared_ptr<const MappedFile> file;
    Floats computed;  // Holds the data, in place of a file.

    const char* at(int64_t row, int64_t column) const;
    std::optional<Patch> within(Span some_rows, Span some_columns) const;
    void copy_to(char* to, int64_t to_stride, DType to_type) const;
    void evict() const;
  };

  // A rectangle of a matrix that is computed, whose own first element lies at the origins.
  struct Region {
    Span rows, columns;
    int64_t row_origin = 0, column_origin = 0;

    void shift(int64_t down, int64_t across);
    void transpose();
  };

  // A low-rank term. Its factors hold `depth` numbers for each row and for each column.
  struct Product : Region {
    int64_t depth;
    Floats by_row, by_column;

    void add_to(float* to, Span some_rows, Span some_columns) const;
  };

  struct Quantized : Region {
    std::shared_ptr<const OpenFourBit> open;
    bool is_transposed = false;

    void write_to(float* to, Span some_rows, Span some_columns) const;
  };

  struct Computed : Region {
    DType type;
    std::shared_ptr<const Compute> compute;
    bool is_transposed = false;

    // Computes what it has of that rectangle.
    std::optional<Patch> patch_of(Span some_rows, Span some_columns) const;
  };

  void read_rectangle(Span rows, Span columns, float* to) const;
  std::vector<float> floats() const;

  Shape shape_;
  std::vector<Patch> patches_;
  std::vector<Quantized> quantized_;
  std::vector<Computed> computed_;
  std::vector<Product> products_;
};

using NamedLazyTensors = std::map<std::string, LazyTensor>;
using Weights = std::vector<LazyTensor>;  // By Param, in our own layout.

// Returns |a - b| / |a| for two tensors of one shape. It is 0 only if their values are equal.
double distance(const LazyTensor& a, const LazyTensor& b);

}  // namespace megalith
