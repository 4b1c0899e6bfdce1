// The safetensors format, as one file or as shards with an index.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "base/file.h"
#include "tensor/dtype.h"

namespace megalith {

struct StoredTensor {
  std::string type_name;      // As the file has it: "BF16".
  std::optional<DType> type;  // If it is a floating-point type that we compute with.
  std::vector<int64_t> shape;
  std::string_view bytes;  // Mapped, and perhaps unaligned.
  const MappedFile* file = nullptr;
};

class TensorFiles {
 public:
  // A .safetensors file, or the .index.json of its shards.
  explicit TensorFiles(const fs::path& path);

  // STEM.safetensors.index.json or STEM.safetensors in `folder`, if either is there.
  static std::optional<fs::path> find(const fs::path& folder, const std::string& stem);

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const fs::path& path() const { return path_; }

 private:
  void add_file(const fs::path& path);

  fs::path path_;
  std::deque<MappedFile> files_;
  std::map<std::string, StoredTensor> tensors_;
};

using ByteSink = std::function<void(std::string_view)>;

struct TensorHeading {
  std::string name;
  DType type;
  std::vector<int64_t> shape;
};

struct TensorFilesPlan {
  struct File {
    std::string name;    // STEM-00001-of-0000N.safetensors
    std::string header;  // The bytes of the next `tensors` tensors follow it, in order.
    size_t tensors = 0;
  };
  std::vector<File> files;
  std::string index_name, index;
};

inline constexpr int64_t kUsualFileBytes = 5'000'000'000;

TensorFilesPlan plan_tensor_files(const std::string& stem,
                                  const std::vector<TensorHeading>& tensors,
                                  int64_t file_bytes = kUsualFileBytes);

}  // namespace megalith
