// The safetensors format, as one file or as shards with an index.
#pragma once

#include <set>

#include "formats/stored_tensor.h"

namespace megalith {

bool is_safetensors(std::string_view bytes);  // Told from its first bytes.

// The files that an .index.json names, all of which would lie beside it.
std::set<std::string> shards_in_index(const fs::path& index);

// The named tensors of a weights file or its shards, memory-mapped.
class TensorFiles {
 public:
  // A file of safetensors or a state dict from torch.save, or the .index.json of such shards.
  explicit TensorFiles(const fs::path& path);

  // STEM.safetensors.index.json or STEM.safetensors in `folder`, if either is there.
  static std::optional<fs::path> find(const fs::path& folder, const std::string& stem);

  const StoredTensors& tensors() const { return tensors_; }
  const fs::path& path() const { return path_; }

 private:
  void add_file(const fs::path& path);

  fs::path path_;
  StoredTensors tensors_;
};

struct TensorHeading {
  std::string name;
  DType type;
  std::vector<int64_t> shape;
};

// The file names, headers and index with which tensors are to be written as safetensors.
struct TensorFilesPlan {
  struct File {
    std::string name;    // STEM-00001-of-0000N.safetensors
    std::string header;  // The bytes of the next `tensors` tensors follow it, in order.
    size_t tensors = 0;
  };
  std::vector<File> files;
  std::optional<File>
      copies;  // STEM-copied.safetensors, whose tensors are in the order of their names.
  std::string index_name, index;
};

inline constexpr int64_t kUsualFileBytes = 5'000'000'000;

// Tensors that are `copied` get a file of their own, which changes nothing but the index.
TensorFilesPlan plan_tensor_files(const std::string& stem,
                                  const std::vector<TensorHeading>& tensors,
                                  int64_t file_bytes = kUsualFileBytes,
                                  const StoredTensors* copied = nullptr);

int64_t bytes_in(const StoredTensors& tensors);
// Sends the tensors' bytes, and leaves none of their pages in the resident set.
void stream_tensors(const StoredTensors& tensors, const ByteSink& sink);

}  // namespace megalith
