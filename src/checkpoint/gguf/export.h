// Writes a model as one GGUF file, a band of rows at a time.
#pragma once

#include "checkpoint/convert.h"
#include "checkpoint/gguf/tensors.h"

namespace megalith {

class GgufExport {
 public:
  // Refuses what llama.cpp would not run as we do. `name` is the file's.
  GgufExport(const Conversion& conversion, const std::string& name);

  int64_t bytes() const { return std::ssize(header_) + tensor_bytes_; }
  const std::string& modelfile() const { return modelfile_; }
  void write(const ByteSink& sink) const;

 private:
  std::vector<ExportedTensor> tensors_;
  std::vector<GgufTensor> records_;
  std::string header_, modelfile_;
  int64_t tensor_bytes_ = 0;
};

}  // namespace megalith
