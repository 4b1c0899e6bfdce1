// Applies a family's naming rules to list the tensors that its files hold.
#pragma once

#include "model/config/model_config.h"
#include "params/table.h"

namespace megalith {

// A tensor in a file, and the ranges of a parameter's rows that it holds.
struct NamedTensor {
  struct Run {
    int64_t first, count;
  };

  std::string name;
  Param param;
  std::vector<Run> runs;
  bool transposed = false;      // The file has each matrix as [in, out].
  bool is_convolution = false;  // The file has it as [channels, 1, taps].
  int64_t experts = 0;      // If not 0, the file has it as one matrix or vector for each expert.
  bool alternates = false;  // Each of those takes rows from its two halves in turn.
  bool experts_vary_fastest = false;  // The file has them as [out, in · experts], as PEFT has B.

  int64_t matrices() const { return std::max<int64_t>(experts, 1); }

  Shape shape(const ParamTable& table) const;  // In the file, as a vector or a matrix.
  std::vector<int64_t> dimensions(const ParamTable& table) const;  // In the file's header.
};

// The family "megalith" gives our own names and layouts, one tensor for each parameter.
// Frozen parameters are left out, except for buffers. An optimizer's state has none of those.
std::vector<NamedTensor> name_tensors(const Naming& naming, const ModelSpec& spec,
                                      const ParamTable& table, bool with_buffers = true);

// A linear module other than the head, as the family's class in transformers has it and PEFT would
// adapt it.
struct Module {
  std::string name;    // "model.layers.0.self_attn.q_proj"
  std::string matrix;  // Our matrix that holds it: "blocks.0.attention.qkv".
  // The LoraSpec site of an adapter on this module: the matrix, or a section of it.
  std::string site;
  std::vector<NamedTensor::Run> runs;  // Its rows in the matrix.
  bool transposed = false;
};
std::vector<Module> block_modules(const Naming& naming, const ModelSpec& spec);
// Likewise a matrix of all of a layer's experts, which transformers holds as a bare parameter.
struct ExpertsParameter {
  std::string module, name;  // "model.layers.0.mlp.experts", and "gate_up_proj"
  std::string matrix;        // Ours, which is also the site of an adapter on it.
  int64_t experts = 0;
  bool alternates = false;  // As in NamedTensor.

  std::string full_name() const { return module + "." + name; }
};
std::vector<ExpertsParameter> experts_parameters(const Naming& naming, const ModelSpec& spec);
// The family's module for "tokens" or "head".
std::string vocabulary_module(const Naming& naming, std::string_view ours);

bool stores_transposed(const std::string& family);  // PEFT's fan_in_fan_out.

bool stores_each_expert(const std::string& family);

// Other names that published files use for the same tensor.
std::vector<std::string> other_spellings(const std::string& name);

// Masks and frequencies that old files hold, and that follow from the config.
bool is_derived_buffer(std::string_view name);

}  // namespace megalith
