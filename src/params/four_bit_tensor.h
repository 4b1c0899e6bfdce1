// A matrix in bitsandbytes' 4-bit format, on the host. One is read from a file, or made by
// quantising. backend/ops/four_bit.h has the formulas.
#pragma once

#include <functional>
#include <memory>

#include "backend/ops/four_bit.h"
#include "comm/layout.h"

namespace megalith {

// As the operations take it. It lives as long as the program.
std::span<const float, kCodebookSize> codebook_of(FourBitFormat format);

std::string describe(FourBitFormat format);  // "NF4 with double quantisation"

struct FourBitTensor {
  Shape shape;  // [out, in]
  FourBitFormat format;
  // The arrays may be unaligned.
  std::string_view codes;          // Two in a byte, with the first in the high half.
  std::string_view absmax;         // For each block, its scale's code or its fp32 scale.
  std::string_view nested_absmax;  // fp32, for each nested block.
  float offset = 0;
  std::shared_ptr<const void> owner;  // Of the arrays.

  // Writes a part of a row as fp32 values that lie `stride` apart.
  void dequantize(int64_t row, Span columns, float* to, int64_t stride) const;
  // Writes a part of a row as a FourBitRow.
  void write_row(int64_t row, Span columns, char* to) const;
};

// Quantises to NF4 with double quantisation. `rows` writes those rows of the matrix as fp32, and is
// asked for a few at a time. Refuses a weight that is not finite, and calls the matrix `name`.
FourBitTensor quantize_to_nf4(Shape shape, const std::function<void(Span rows, float* to)>& rows,
                              const std::string& name);

}  // namespace megalith
