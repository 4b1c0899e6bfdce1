#include "checkpoint/hf/quantized.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace megalith {
namespace {

using Sizes = std::vector<int64_t>;

// Removes a tensor of single bytes.
StoredTensor take_bytes(StoredTensors& tensors, const std::string& name, std::string_view type,
                        size_t rank, const std::string& origin) {
  auto found = tensors.extract(name);
  if (!found) not_loaded("{} has no tensor {}; the weights are incomplete", origin, name);
  const StoredTensor& tensor = found.mapped();
  if (tensor.type_name != type || tensor.shape.size() != rank || !tensor.strides.empty() ||
      tensor.bytes.empty() || elements_in(tensor.shape) != std::ssize(tensor.bytes)) {
    not_loaded("{}: {} is {:.40} [{}], where {} with {} axes belongs; load the original model",
               origin, name, tensor.type_name, fmt::join(tensor.shape, ", "), type, rank);
  }
  return tensor;
}

void evict_rows(const StoredTensor& tensor, Span rows, int64_t row_bytes) {
  if (tensor.file)
    tensor.file->evict(tensor.bytes.substr(rows.first * row_bytes, rows.size() * row_bytes));
}

float from_e4m3(uint8_t code) {
  return (code & 0x7F) == 0x7F ? NAN : 256 * from_f16((code & 0x80) << 8 | (code & 0x7F) << 7);
}

// NAME_scale_inv multiplies each block of NAME, or all of it if the config has no block size.
LazyTensor take_fp8(StoredTensors& tensors, const std::string& name, const JsonObject& quantization,
                    const std::string& origin) {
  const StoredTensor codes = take_bytes(tensors, name, "F8_E4M3", 2, origin);
  const Shape shape(codes.shape[0], codes.shape[1]);
  Shape block = shape;
  if (const std::string key = "weight_block_size"; quantization.has(key)) {
    const Json& sizes = quantization.array(key);
    const auto is_size = [](const Json& size) {
      return size.is_number_unsigned() && size > 0 && size <= 1 << 20;
    };
    if (sizes.size() != 2 || !std::ranges::all_of(sizes, is_size))
      refuse("{}: \"{}\" must be two sizes, such as [128, 128]", quantization.origin(), key);
    block = {sizes[0].get<int64_t>(), sizes[1].get<int64_t>()};
  }
  const Shape grid(ceil_div(shape.rows(), block.rows()),
                   ceil_div(shape.columns(), block.columns()));
  StoredTensor stored = std::move(tensors.extract(name + "_scale_inv").mapped());
  if (elements_in(stored.shape) == 1) stored.shape = {1, 1}, stored.strides.clear();
  const LazyTensor scales(stored, fmt::format("{}: {}_scale_inv", origin, name));
  if (scales.shape() != grid) {
    not_loaded(
        "{}: {}_scale_inv is {}, and config.json's weight_block_size makes it {}; use the config "
        "that came with the weights",
        origin, name, scales.shape().str(), grid.str());
  }
  return {shape, DType::kBF16, [=](Span rows, Span columns, float* to) {
            std::vector<float> line(grid.columns());
            for (int64_t row = rows.first; row < rows.end; ++row) {
              if (row == rows.first || row % block.rows() == 0)
                scales.read_floats({row / block.rows(), row / block.rows() + 1}, line.data());
              for (int64_t column = columns.first; column < columns.end; ++column)
                *to++ = from_e4m3(codes.bytes[row * shape.columns() + column]) *
                        line[column / block.columns()];
            }
            evict_rows(codes, rows, shape.columns());
          }};
}

// NAME_blocks is [experts, out, in / 32, 16] with two values in a byte, the low half first, and
// NAME_scales has a power of two for each 32. NAME itself would be [experts, in, out].
LazyTensor take_mxfp4(StoredTensors& tensors, const std::string& name, const std::string& origin) {
  constexpr int64_t kBlock = 32;
  static constexpr float kValues[] = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                      -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  const StoredTensor blocks = take_bytes(tensors, name + "_blocks", "U8", 4, origin);
  const StoredTensor scales = take_bytes(tensors, name + "_scales", "U8", 3, origin);
  const int64_t experts = scales.shape[0], height = scales.shape[1],
                width = kBlock * scales.shape[2];
  if (blocks.shape != Sizes{experts, height, width / kBlock, kBlock / 2} || experts > 1 << 10)
    not_loaded("{}: {}_blocks and its scales do not have MXFP4's shapes; load the original model",
               origin, name);

  const LazyTensor all(
      {experts * height, width}, DType::kBF16, [=](Span rows, Span columns, float* to) {
        for (int64_t row = rows.first; row < rows.end; ++row) {
          float scale = 0;
          for (int64_t column = columns.first; column < columns.end; ++column) {
            const int64_t at = row * width + column;
            if (column == columns.first || at % kBlock == 0)
              scale = std::ldexp(1.0F, uint8_t(scales.bytes[at / kBlock]) - 127);
            *to++ = kValues[uint8_t(blocks.bytes[at / 2]) >> (at % 2 * 4) & 15] * scale;
          }
        }
        evict_rows(blocks, rows, width / 2);
      });
  std::vector<LazyTensor> matrices;
  for (int64_t row = 0; row < experts * height; row += height)
    matrices.push_back(all.rows({row, row + height}).transposed());
  return LazyTensor::stacked(matrices);
}

}  // namespace

bool is_decoded_on_load(const Json& quantization) {
  const Json method =
      quantization.is_object() ? quantization.value("quant_method", Json()) : Json();
  return method == "fp8" || method == "mxfp4";
}

NamedLazyTensors take_quantized_tensors(StoredTensors& tensors, const ModelConfig& config,
                                        const std::string& origin) {
  const std::string key = "quantization_config";
  const Json json = parse_json(config.text, "config.json");
  if (!is_decoded_on_load(json.value(key, Json()))) return {};
  const JsonObject quantization = JsonObject(json, "config.json").object(key);
  Values names;
  for (const auto& entry : tensors) names.push_back(entry.first);
  NamedLazyTensors taken;
  for (const std::string& name : names) {
    const auto stem = [&](std::string_view ending) {
      return name.substr(0, name.size() - ending.size());
    };
    if (name.ends_with(".weight_scale_inv"))
      taken[stem("_scale_inv")] = take_fp8(tensors, stem("_scale_inv"), quantization, origin);
    if (name.ends_with("_proj_blocks"))
      taken[stem("_blocks")] = take_mxfp4(tensors, stem("_blocks"), origin);
    if (name.ends_with(".activation_scale"))
      tensors.erase(name);  // Our activations are not in FP8.
  }
  return taken;
}

}  // namespace megalith
