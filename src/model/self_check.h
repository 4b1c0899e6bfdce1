// The start-up check of a GPU.
#pragma once

#include "model/model.h"

namespace megalith {

inline constexpr int64_t kMiniatureLength = 128;  // One of cuDNN's tiles.

// Builds a miniature of the model, with the same kinds of layer and the same head size, and calls
// `use` on it to do what the run will do. Every operation's result is compared with the CPU's. Does
// nothing unless the back end is a GPU.
void check_device(Backend& backend, const ModelSpec& spec, DType type,
                  const std::function<void(const Model&)>& use,
                  std::optional<Fp8Settings> fp8 = {});

// A `use` for generation. It prefills a prompt, and then decodes a token together with a second
// prompt. Both passes sample with every option turned on.
void decode_miniature(const Model& model, std::optional<Dmc> dmc = {});

}  // namespace megalith
