// Reads and writes the `args` that Megatron-LM and Megatron-DeepSpeed store in a checkpoint.
#pragma once

#include "checkpoint/megatron/rank_tensors.h"
#include "formats/torch/python_value.h"

namespace megalith {

// `top` is the top-level dict of a rank's file. Refuses, by name, any argument that we do not
// implement.
Architecture megatron_architecture(const PyValue& top, const std::string& origin);

// A size in `args`, by the first of its names that is set.
int64_t stored_size(const PyValue& args, std::initializer_list<std::string_view> names,
                    std::optional<int64_t> fallback, const std::string& origin);

// Copies the run's arguments and state into `source`, from the top-level dict of a Megatron or
// DeepSpeed file.
void read_run(const PyValue& top, Source& source);

// A pickled argparse.Namespace. Refuses a model that Megatron has no arguments for. `more` has
// further arguments, as Python prints them.
std::string pickled_args(const ModelConfig& config, DType type,
                         const std::map<std::string, std::string>& more);

}  // namespace megalith
