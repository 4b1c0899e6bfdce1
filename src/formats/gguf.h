// GGUF, the format of llama.cpp: a header of typed keys and tensor records, then the tensors'
// bytes.
#pragma once

#include <span>

#include "io/json.h"

namespace megalith {

inline constexpr std::string_view kGgufMagic = "GGUF";

// The types that we write, by ggml's numbers.
enum class GgmlType : uint32_t { kF32 = 0, kF16 = 1, kQ8_0 = 8, kBF16 = 30 };
inline constexpr int64_t kQ8Block = 32;

std::string_view name_of(GgmlType type);

struct GgufTensor {
  std::string name;
  GgmlType type = GgmlType::kF32;
  std::vector<int64_t> shape;  // The outermost first, which is the reverse of the file's order.

  std::optional<int64_t> bytes() const;  // Nothing for a type that we do not know.
};

// Builds a header. T is uint32_t, int32_t, float, bool or std::string.
class GgufHeader {
 public:
  template <typename T>
  void set(const std::string& key, const T& value);
  template <typename T>
  void set_list(const std::string& key, const std::vector<T>& values);
  void add(const GgufTensor& tensor);

  std::string bytes() const;
  int64_t tensor_bytes() const { return offset_; }
  // What must follow the header or a tensor of this size.
  static std::string padding(int64_t bytes);

 private:
  std::string keys_, records_;
  uint64_t key_count_ = 0, tensor_count_ = 0;
  int64_t offset_ = 0;
};

// Returns nothing if a value is not finite, or too large for the type.
std::optional<std::string> encode_as(GgmlType type, std::span<const float> values);

struct GgufContents {
  std::string metadata;  // A JSON object, in which a long list is only {"length": N}.
  std::vector<GgufTensor> tensors;
};

// Refuses a file that is cut short or malformed. `origin` names it.
GgufContents read_gguf(std::string_view bytes, const std::string& origin);

}  // namespace megalith
