// Reads, writes and merges LoRA adapters in PEFT's format: adapter_config.json and
// adapter_model.safetensors.
#pragma once

#include "checkpoint/source.h"
#include "config/flags/lora.h"

namespace megalith {

// Token ids, keyed by a suffix of a module's name. The empty key stands for the embedding.
using TokensByModule = std::map<std::string, std::vector<int32_t>>;

struct AdapterConfig {
  fs::path path;
  std::string base;
  LoraSpec lora;  // Without its sites, which are found from the tensors.
  bool ties_saved_modules = false;
  bool load_in_4bit = false;  // Our own key. PEFT does not record that the base was quantised.
  TokensByModule tokens;
  Values target_parameters;
};

// Refuses by name any variant of LoRA that we do not implement.
AdapterConfig read_adapter_config(const fs::path& folder);
std::string adapter_config_text(const ModelConfig& config);

// The sites of adapters on experts that PEFT's target_parameters name. `origin` is for errors.
std::set<std::string> expert_sites_named(const Values& targets, const ModelConfig& model,
                                         const std::string& origin);

// Returns the adapters that the flags ask for on this model. Adapters that it already has are kept.
LoraSpec choose_lora(const LoraFlags& flags, const ModelConfig& model);

// Returns the base model with the adapter applied, unmerged.
Source read_adapter(const AdapterConfig& adapter, Source base);

// Lists the adapter's tensors under PEFT's names. An adapter on a matrix that the family stores in
// parts is written once for each part, each with a full copy of A.
std::vector<NamedTensor> name_adapter_tensors(const Naming& naming, const ModelSpec& spec,
                                              const ParamTable& table);

// Merges the adapters into the base weights, and returns those of the equivalent plain model.
Weights merge_adapters(const ModelConfig& config, const ParamTable& table, Weights weights);

}  // namespace megalith
