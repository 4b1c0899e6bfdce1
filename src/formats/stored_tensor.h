// A tensor where it lies in a mapped file, whatever the file's format.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "tensor/dtype.h"

namespace megalith {

struct StoredTensor {
  std::string type_name;      // As safetensors spells it: "BF16".
  std::optional<DType> type;  // If it is a floating-point type that we compute with.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // In elements. None means dense and row-major.
  std::string_view bytes;        // From the first element to the last, and perhaps unaligned.
  std::shared_ptr<const MappedFile> file;
};

// Nothing if the count is absurd. Otherwise its size in any type fits 64 bits too.
inline std::optional<int64_t> elements_in(const std::vector<int64_t>& shape) {
  if (std::ranges::count(shape, 0) > 0) return 0;
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(elements, size, &elements) || elements > 1LL << 56)
      return std::nullopt;
  }
  return elements;
}

using StoredTensors = std::map<std::string, StoredTensor>;
using ByteSink = std::function<void(std::string_view)>;

[[noreturn]] inline void damaged_file(const std::string& origin, std::string_view why) {
  throw Error(Status::kRefused, cause::kCheckpointCorrupt,
              fmt::format("{} {}; copy or download it again", origin, why));
}

}  // namespace megalith
