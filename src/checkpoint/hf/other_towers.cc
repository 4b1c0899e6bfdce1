#include "checkpoint/hf/other_towers.h"

#include "base/strings.h"
#include "checkpoint/reshard/lazy_tensor.h"
#include "formats/safetensors.h"
#include "hub/symlinks.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

// A layer that uses another's keys and values may still have its own weights for them on disk.
bool is_unused(const std::string& name, const ModelConfig& config) {
  for (int64_t layer = 0; layer < config.spec.layers(); ++layer) {
    if (!config.spec.blocks[layer].attention.kv_source) continue;
    const std::string attention = fmt::format("{}layers.{}.self_attn.", config.file_prefix, layer);
    if (name.starts_with(attention + "k_") || name.starts_with(attention + "v_")) return true;
  }
  return false;
}

bool is_dense(const StoredTensor& tensor) {
  int64_t step = 1;
  for (size_t i = tensor.strides.size(); i-- > 0; step *= tensor.shape[i]) {
    if (tensor.shape[i] > 1 && tensor.strides[i] != step) return false;
  }
  return true;
}

}  // namespace

std::string find_text_prefix(const StoredTensors& tensors, const ModelConfig& config) {
  for (const std::string_view prefix : kTextPrefixes) {
    if (tensors.contains(std::string(prefix) + "norm.weight")) return std::string(prefix);
  }
  return config.file_prefix;  // Loading then names a tensor that is missing.
}

StoredTensors split_off_other_towers(StoredTensors& tensors, const ModelConfig& config,
                                     const std::string& origin) {
  StoredTensors others;
  const std::string head = vocabulary_module(config.in_weights(), "head");
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(head) ||
        (name.starts_with(config.file_prefix) && !is_unused(name, config)))
      continue;
    if (!is_dense(tensor))
      not_loaded("{}: {} is stored with strides; save the model again as safetensors", origin,
                 name);
    others.emplace(name, tensor);
  }
  std::erase_if(tensors, [&](const auto& entry) { return others.contains(entry.first); });
  return others;
}

// Other files may be a user's data, which must not travel with a checkpoint that gets published.
std::map<std::string, std::string> processor_files(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const std::string& name : names_in(folder)) {
    const bool is_wanted = name.ends_with("processor_config.json") || name == "tekken.json" ||
                           name == "LICENSE" || name == "NOTICE";
    if (is_wanted && fs::is_regular_file(folder / name))
      files[name] = read_bytes(without_link_out(folder / name));
  }
  return files;
}

HeldTensors::HeldTensors(StoredTensors tensors) : tensors_(std::move(tensors)) {
  bytes_.reserve(bytes_in(tensors_));
  stream_tensors(tensors_, [&](std::string_view piece) { bytes_ += piece; });
  for (size_t at = 0; auto& [name, tensor] : tensors_) {
    tensor.bytes = std::string_view(bytes_).substr(at, tensor.bytes.size());
    tensor.file.reset();
    at += tensor.bytes.size();
  }
}

}  // namespace megalith
