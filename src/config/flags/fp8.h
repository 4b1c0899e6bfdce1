// Megatron's flags for FP8.
#pragma once

#include "config/flags/table.h"
#include "model/fp8.h"

namespace megalith {

struct Fp8Flags {
  std::optional<DType> gradient_type;  // From --fp8-format. Empty if FP8 is off.
  Fp8Settings settings;
  bool ends_in_bf16 = false, no_weight_gradients = false;
  int64_t first_layers = 1, last_layers = 1;
};

void add_fp8_flags(FlagTable& table, Fp8Flags& flags);

// Returns nothing if FP8 is off. Refuses a model, a layout or a precision that it does not suit.
std::optional<Fp8Settings> choose_fp8(const Fp8Flags& flags, DType type, const ModelSpec& spec,
                                      const Layout& layout, int64_t sequence_length);

}  // namespace megalith
