#include "checkpoint/hf/other_towers.h"

#include "base/strings.h"
#include "checkpoint/native/manifest.h"
#include "checkpoint/reshard/lazy_tensor.h"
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

// Weights in any format would be stale, and the configs and the tokenizer are written anew.
bool is_copied(const std::string& name) {
  for (const char* start :
       {".", "config.json", "generation_config", "adapter_", "optimizer", "trainer_state",
        "tokenizer", "vocab.", "merges.", "special_tokens", "added_tokens", "chat_template"}) {
    if (name.starts_with(start)) return false;
  }
  for (const char* end : {".json", ".jinja", ".md", ".py", ".txt", "LICENSE", "NOTICE"}) {
    if (name.ends_with(end)) return !name.ends_with(".index.json") && name != kManifestName;
  }
  return false;
}

}  // namespace

int64_t OtherTowers::tensor_bytes() const {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += std::ssize(tensor.bytes);
  return bytes;
}

OtherTowers split_off_other_towers(StoredTensors& tensors, const fs::path& folder,
                                   ModelConfig& config) {
  const auto* prefix = std::ranges::find_if(kTextPrefixes, [&](std::string_view each) {
    return tensors.contains(std::string(each) + "norm.weight");
  });
  if (prefix == std::end(kTextPrefixes)) return {};  // Loading then names a tensor that is missing.
  config.file_prefix = *prefix;

  OtherTowers others;
  const std::string head = vocabulary_module(config.in_weights(), "head");
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(head) || (name.starts_with(*prefix) && !is_unused(name, config))) continue;
    if (!is_dense(tensor))
      not_loaded("{}: {} is stored with strides; save the model again as safetensors",
                 folder.string(), name);
    others.tensors.emplace(name, tensor);
  }
  std::erase_if(tensors, [&](const auto& entry) { return others.tensors.contains(entry.first); });
  for (const std::string& name : names_in(folder)) {
    if (is_copied(name) && fs::is_regular_file(folder / name))
      others.files[name] = read_bytes(without_link_out(folder / name));
  }
  return others;
}

}  // namespace megalith
