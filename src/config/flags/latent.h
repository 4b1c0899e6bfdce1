// Megatron's flags for multi-head latent attention.
#pragma once

#include "config/flags/table.h"
#include "model/spec.h"

namespace megalith {

struct LatentFlags {
  bool on = false;
  std::optional<int64_t> query_rank, kv_rank, plain_size, rotary_size, value_size;
  std::string rope_type;
  std::optional<double> factor, mscale, mscale_all_dim;  // YaRN's.
  std::optional<int64_t> original_positions;             // Only a checkpoint gives this.
};

void add_latent_flags(FlagTable& table, LatentFlags& flags);
// Gives latent attention to a model, if the flags ask for it, and changes what it has.
void overlay_latent_attention(const LatentFlags& flags, ModelSpec& spec);
// For a model without latent attention, returns the `given` flags that then have no effect.
Values unused_latent_flags(const Settings& given, const ModelSpec& spec);

}  // namespace megalith
