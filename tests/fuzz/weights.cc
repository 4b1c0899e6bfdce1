#include "base/strings.h"
#include "checkpoint/load.h"
#include "checkpoint/survey.h"
#include "formats/packed.h"
#include "formats/safetensors.h"
#include "formats/torch/torch_file.h"
#include "fuzz/targets.h"
#include "io/untrusted.h"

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

void read_weights(const fs::path& path) {
  const Checkpoint checkpoint(path, HubFiles::kModel, {.name = path / "base"});
  for (const LazyTensor& values : checkpoint.weights(table_of(checkpoint.config().spec)))
    values.stream(DType::kF32, [](std::string_view) {});
}

// A safetensors file is given as its header, a line feed and its data, so that the header may
// change its length.
void write_named(const fs::path& folder, std::string_view part) {
  const std::string name(part.substr(0, part.find('\n')));
  if (name == part || name.size() > 200 || !std::ranges::all_of(split(name, '/'), stays_in_folder))
    return;
  std::string bytes(part.substr(name.size() + 1));
  if (const size_t end = bytes.find('\n'); end != bytes.npos && name.ends_with(".safetensors"))
    bytes = packed(uint64_t{end}) + bytes.erase(end, 1);
  make_folders((folder / name).parent_path());
  FileWriter(folder / name).write(bytes);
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
  if (input.find("checkpoint_version") != input.npos) read_weights(path);
}

void safetensors(std::string_view input) {
  const fs::path folder =
      folder_of(input, {"model.safetensors", "config.json", "model.safetensors.index.json"});
  if (const auto path = TensorFiles::find(folder, "model"))
    check_bounds(TensorFiles(*path).tensors());
  if (fs::exists(folder / "config.json")) read_weights(folder);
}

// A config.json that is accepted must give a model whose tensors have names, and must read the same
// after it is saved with a longer context.
void model_config(std::string_view input) {
  ModelConfig config = parse_model_config(std::string(input), "config.json");
  if (config.spec.layers() > 64) return;  // Such a model only takes longer.
  name_tensors(config.in_weights(), config.spec, table_of(config.spec));
  text_model_of(config);
  config.spec.max_positions += config.spec.max_positions < 1 << 20 ? 7 : 0;
  const ModelConfig saved = parse_model_config(saved_config_text(config, DType::kBF16), "saved");
  MEGALITH_CHECK(saved.spec.blocks == config.spec.blocks);
}

// A checkpoint of many files, as `inspect` and `convert` read it. Each part starts with its path.
void model_folder(std::string_view input) {
  const fs::path folder = folder_of("", {});
  try {
    for (const std::string_view part : parts_of(input)) write_named(folder, part);
  } catch (const Error&) {
    return;  // One path is both a file and a folder.
  }
  survey_files(folder, folder);
  read_weights(folder);
}

}  // namespace megalith::fuzz
