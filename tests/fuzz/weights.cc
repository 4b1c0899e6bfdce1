#include "checkpoint/load.h"
#include "formats/safetensors.h"
#include "formats/torch_file.h"
#include "fuzz/targets.h"

namespace megalith::fuzz {
namespace {

// The sanitizer does not watch mapped files, so a tensor's bounds are checked here.
void check_bounds(const StoredTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.type || std::ranges::count(tensor.shape, 0) > 0) continue;
    const std::string_view file = tensor.file->bytes();
    MEGALITH_CHECK(file.begin() <= tensor.bytes.begin() && tensor.bytes.end() <= file.end());
    double last = 0, dense = 1;
    for (size_t axis = tensor.shape.size(); axis-- > 0; dense *= double(tensor.shape[axis])) {
      const double stride = tensor.strides.empty() ? dense : double(tensor.strides[axis]);
      MEGALITH_CHECK(tensor.shape[axis] > 0 && (stride >= 0 || tensor.shape[axis] == 1));
      last += double(tensor.shape[axis] - 1) * stride;
    }
    MEGALITH_CHECK((last + 1) * size_of(*tensor.type) <= double(tensor.bytes.size()));
  }
}

void find_weights(const fs::path& path) {
  const Checkpoint checkpoint(path);
  checkpoint.weights(table_of(checkpoint.config().spec));
}

}  // namespace

void pickle(std::string_view input) {
  PickleGlobals seen;
  if (!is_zip(input)) {  // From the heap first, where a read past the end shows.
    std::string_view rest = input;
    Unpickler("input", seen).read(rest);
  }
  const fs::path path = folder_of(input, {"model_optim_rng.pt"}) / "model_optim_rng.pt";
  const TorchFile file(path, &seen);
  check_bounds(file.tensors(file.root()));
  if (input.find("checkpoint_version") != input.npos) find_weights(path);
}

void safetensors(std::string_view input) {
  const fs::path folder =
      folder_of(input, {"model.safetensors", "config.json", "model.safetensors.index.json"});
  if (const auto path = TensorFiles::find(folder, "model"))
    check_bounds(TensorFiles(*path).tensors());
  if (fs::exists(folder / "config.json")) find_weights(folder);
}

}  // namespace megalith::fuzz
