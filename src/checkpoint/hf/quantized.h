// Reads weights that were published in fewer bits: DeepSeek's FP8, and gpt-oss's MXFP4. They are
// decoded to bf16 as they load, and are then like any others.
#pragma once

#include "checkpoint/reshard/lazy_tensor.h"
#include "io/json.h"

namespace megalith {

// Whether a config's quantization_config is of one of those kinds.
bool is_decoded_on_load(const Json& quantization);

// Removes such weights and their scales from `tensors`, and returns them as they would have been
// stored without quantisation.
NamedLazyTensors take_quantized_tensors(StoredTensors& tensors, const ModelConfig& config,
                                        const std::string& origin);

}  // namespace megalith
