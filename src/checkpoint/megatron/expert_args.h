// Megatron's stored arguments for a mixture of experts, and for latent attention.
#pragma once

#include "checkpoint/megatron/stored_args.h"
#include "formats/torch/torch_save.h"

namespace megalith {

// These change a spec that has been read as that of a dense GPT.
void read_expert_args(const StoredArgs& args, ModelSpec& spec);
void read_latent_attention_args(const StoredArgs& args, ModelSpec& spec);

// Adds the arguments for both, in place of any of the same names.
void add_expert_args(const ModelSpec& spec, pickled::Dict& args);

}  // namespace megalith
