#include "checkpoint/hf/bitsandbytes.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace megalith {
namespace {

constexpr std::string_view kQuantState = ".quant_state.bitsandbytes__";

std::string state_name(const std::string& weight, FourBitFormat format) {
  return fmt::format("{}{}{}", weight, kQuantState, format.is_fp4 ? "fp4" : "nf4");
}

// The tensors that stand for one weight.
class QuantState {
 public:
  QuantState(StoredTensors& tensors, std::string weight, const std::string& origin)
      : tensors_(tensors), weight_(std::move(weight)), origin_(origin) {}

  LazyTensor take(FourBitFormat format) {
    const Json json =
        parse_json(take_bytes(state_name("", format)), fmt::format("{}: {}", origin_, weight_));
    const JsonObject state(json, fmt::format("{}: the quant_state of {}", origin_, weight_));
    if (state.get<int64_t>("blocksize") != FourBitRow::kBlock ||
        state.get<int64_t>("nested_blocksize", 256) != 256) {
      not_loaded(
          "{} has blocks of {} weights, and only {} is implemented; load the original model with "
          "--load-in-4bit",
          state.origin(), state.get<int64_t>("blocksize"), FourBitRow::kBlock);
    }
    FourBitTensor tensor{.shape = shape_in(state), .format = format};
    const int64_t weights = tensor.shape.size(), blocks = ceil_div(weights, FourBitRow::kBlock);
    tensor.codes = take_bytes("", ceil_div(weights, 2));
    tensor.absmax = take_bytes(".absmax", format.double_quant ? blocks : 4 * blocks);
    take_map(".quant_map", codebook_of(format).first(kFourBitValues));
    if (format.double_quant) {
      tensor.nested_absmax =
          take_bytes(".nested_absmax", 4 * ceil_div(weights, FourBitRow::kNestedBlock));
      tensor.offset = float(state.get<double>("nested_offset"));
      take_map(".nested_quant_map", codebook_of(format).subspan(kFourBitValues));
    }
    // Once a reader is done with the tensor, its pages leave the resident set.
    return {tensor.shape,
            [tensor, stored = std::make_shared<const std::vector<StoredTensor>>(taken_)] {
              FourBitTensor opened = tensor;
              opened.owner = {stored.get(), [stored](const void*) {
                                for (const StoredTensor& each : *stored) {
                                  if (each.file) each.file->evict(each.bytes);
                                }
                              }};
              return opened;
            }};
  }

 private:
  Shape shape_in(const JsonObject& state) const {
    const Json& sizes = state.array("shape");
    const auto is_size = [](const Json& size) {
      return size.is_number_unsigned() && size > 0 && size <= 1 << 24;
    };
    if (sizes.size() != 2 || !std::all_of(sizes.begin(), sizes.end(), is_size))
      damaged_file(origin_, fmt::format("gives {} the shape {:.60}", weight_, dump_json(sizes)));
    return {sizes[0].get<int64_t>(), sizes[1].get<int64_t>()};
  }

  // Codes may be stored under any type, as for FSDP, so only their bytes count.
  std::string_view take_bytes(const std::string& ending, std::optional<int64_t> bytes = {}) {
    auto found = tensors_.extract(weight_ + ending);
    if (!found || (bytes && std::ssize(found.mapped().bytes) != *bytes)) {
      not_loaded("{}: {}{} is {}; the weights are incomplete or belong to another config.json",
                 origin_, weight_, ending,
                 found ? "not of the size that its quantisation needs" : "missing");
    }
    return taken_.emplace_back(std::move(found.mapped())).bytes;
  }

  // The file's own maps were rounded by PyTorch, and may differ from ours in the last bits.
  void take_map(const std::string& ending, std::span<const float> expected) {
    std::vector<float> values(expected.size());
    std::memcpy(values.data(), take_bytes(ending, expected.size_bytes()).data(),
                expected.size_bytes());
    if (std::ranges::equal(values, expected,
                           [](float a, float b) { return std::abs(a - b) < 1e-6; }))
      return;
    not_loaded(
        "{}: {}{} is not bitsandbytes' usual one; load the original model with --load-in-4bit",
        origin_, weight_, ending);
  }

  StoredTensors& tensors_;
  std::string weight_;
  const std::string& origin_;
  std::vector<StoredTensor> taken_;
};

}  // namespace

FourBitSpec read_four_bit_config(const JsonObject& quantization, const ModelConfig& config) {
  FourBitSpec spec{{.is_fp4 = quantization.get<std::string>("bnb_4bit_quant_type", "fp4") == "fp4",
                    .double_quant = quantization.get("bnb_4bit_use_double_quant", false)}};
  if (!quantization.has("llm_int8_skip_modules")) return spec;
  std::set<std::string> listed;
  for (const Json& name : quantization.array("llm_int8_skip_modules")) {
    if (name.is_string()) listed.insert(name);
  }
  // A name stands for a module, for those inside it, or for all that end so.
  for (const Module& module : block_modules(config.in_weights(), config.spec)) {
    const std::string name = module.name + ".";
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
      if (listed.contains(name.substr(0, dot)) ||
          (dot < module.name.size() && listed.contains(module.name.substr(dot + 1))))
        spec.skipped.insert(module.matrix);
    }
  }
  return spec;
}

void find_skipped_matrices(const StoredTensors& tensors, ModelConfig& config) {
  FourBitSpec& spec = config.spec.four_bit.value();
  spec.skipped.clear();
  for (const Module& module : block_modules(config.in_weights(), config.spec)) {
    if (!tensors.contains(state_name(module.name + ".weight", spec.format)))
      spec.skipped.insert(module.matrix);
  }
}

bool is_quant_state(std::string_view tensor_name) { return contains(tensor_name, kQuantState); }

NamedLazyTensors take_four_bit_tensors(StoredTensors& tensors, const ModelConfig& config,
                                       const std::string& origin) {
  Values weights;
  for (const auto& [name, tensor] : tensors) {
    if (is_quant_state(name)) weights.push_back(name.substr(0, name.find(kQuantState)));
  }
  if (!weights.empty() && !config.spec.four_bit) {
    not_loaded(
        "{}: {} is in 4 bits, and config.json has no \"quantization_config\"; use the config that "
        "came with the weights",
        origin, weights[0]);
  }
  NamedLazyTensors taken;
  for (const std::string& name : weights) {
    const LazyTensor matrix = QuantState(tensors, name, origin).take(config.spec.four_bit->format);
    // bitsandbytes turns GPT-2's [in, out] matrices into [out, in].
    taken[name] =
        stores_transposed(config.family) && name != "lm_head.weight" ? matrix.transposed() : matrix;
  }
  return taken;
}

// The scales' offset belongs to one of transformers' modules, so the parts of a fused matrix are
// quantised apart.
Source in_four_bits(Source source) {
  if (source.config.spec.four_bit) return source;
  if (source.config.spec.first_experts())
    refuse("a mixture of experts cannot be in 4 bits; leave --load-in-4bit out");
  source.config.spec.four_bit = FourBitSpec();
  source.config.is_quantized_on_load = true;
  source.weights = [original = source.weights, config = source.config](const ParamTable& table) {
    Weights weights = original(table);
    // Readers go through a module from its first row to its last, so only the latest is kept.
    const auto latest = std::make_shared<std::pair<std::string, FourBitTensor>>();
    std::map<int, LazyTensor> quantized;
    for (const Module& module : block_modules(config.in_weights(), config.spec)) {
      const int index = table.find(module.matrix + ".weight").index;
      const LazyTensor wide = weights[index].gather(module.runs);
      const auto open = [latest, wide, name = module.name] {
        if (latest->first == name) return latest->second;
        *latest = {};
        *latest = {name, quantize_to_nf4(wide.shape(),
                                         std::bind_front(&LazyTensor::read_floats, &wide), name)};
        return latest->second;
      };
      quantized.try_emplace(index, weights[index].shape())
          .first->second.scatter({wide.shape(), open}, module.runs);
    }
    for (auto& [index, matrix] : quantized) weights[index] = std::move(matrix);
    return weights;
  };
  return source;
}

}  // namespace megalith
