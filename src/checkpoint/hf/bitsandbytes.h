// 4-bit models: the folders that bitsandbytes saves, and quantising any other model as it loads.
#pragma once

#include "checkpoint/source.h"

namespace megalith {

// Returns the FourBitSpec of a config.json that has a "quantization_config". Its skipped matrices
// are those that the config lists, until find_skipped_matrices() has seen the tensors.
FourBitSpec read_four_bit_config(const JsonObject& quantization, const ModelConfig& config);
void find_skipped_matrices(const StoredTensors& tensors, ModelConfig& config);

bool is_quant_state(std::string_view tensor_name);

// Removes each 4-bit matrix from `tensors`, with its scales, and returns it under its weight's name
// and in the arrangement that the family's files usually have.
NamedLazyTensors take_four_bit_tensors(StoredTensors& tensors, const ModelConfig& config,
                                       const std::string& origin);

// Returns the model that transformers' load_in_4bit would make of `source`, in NF4 with double
// quantisation. One module at a time is quantised, when it is read. A 4-bit model is unchanged.
Source in_four_bits(Source source);

}  // namespace megalith
