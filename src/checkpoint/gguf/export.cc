#include "checkpoint/gguf/export.h"

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/gguf/modelfile.h"
#include "checkpoint/gguf/vocabulary.h"

namespace megalith {
namespace {

GgmlType ggml_type_of(DType type) {
  return type == DType::kF32   ? GgmlType::kF32
         : type == DType::kF16 ? GgmlType::kF16
                               : GgmlType::kBF16;
}

// llama.cpp needs fp32 for everything that is no operand of a matmul or an embedding of tokens.
GgufTensor record_of(const ExportedTensor& tensor, GgmlType type) {
  const Shape shape = tensor.values.shape();
  if (shape.rank() == 1 && tensor.matrices > 0)
    return {tensor.name, GgmlType::kF32, {tensor.matrices, shape.size() / tensor.matrices}};
  if (shape.rank() == 1 || contains(tensor.name, "ffn_gate_inp_shexp"))
    return {tensor.name, GgmlType::kF32, {shape.size()}};
  if (tensor.name.starts_with("position_embd") || contains(tensor.name, "conv1d") ||
      contains(tensor.name, "ffn_gate_inp"))
    type = GgmlType::kF32;
  if (type == GgmlType::kQ8_0 && shape.columns() % kQ8Block != 0) type = GgmlType::kF16;
  if (const int64_t count = tensor.matrices; count > 0)
    return {tensor.name, type, {count, shape.rows() / count, shape.columns()}};
  return {tensor.name, type, {shape.rows(), shape.columns()}};
}

std::optional<ChatFormat> usable_chat_format(const Tokenizer& tokenizer,
                                             const ModelConfig& config) {
  try {
    return ChatFormat::open(tokenizer, "", {.end_tokens = config.end_tokens});
  } catch (const Error& error) {
    warn_of("odd-tokenizer", "the Modelfile has no TEMPLATE: {}", error.what());
    return std::nullopt;
  }
}

}  // namespace

GgufExport::GgufExport(const Conversion& conversion, const std::string& name) {
  const ModelConfig& config = conversion.config;
  const Tokenizer& tokenizer = *conversion.tokenizer;
  const GgmlType type = conversion.in_q8 ? GgmlType::kQ8_0 : ggml_type_of(conversion.type.value());
  static const std::map<GgmlType, uint32_t> kFileTypes = {
      {GgmlType::kF32, 0}, {GgmlType::kF16, 1}, {GgmlType::kQ8_0, 7}, {GgmlType::kBF16, 32}};

  GgufHeader header;
  const GgufModel model = describe_for_gguf(config, header);
  header.set("general.name", fs::path(name).stem().string());
  header.set("general.file_type", kFileTypes.at(type));
  header.set("general.quantization_version", uint32_t{2});
  const std::optional<ChatFormat> chat = usable_chat_format(tokenizer, config);
  write_gguf_vocabulary(tokenizer, chat, config, header);
  tensors_ = gguf_tensors(model, config.spec, conversion.table, conversion.weights);
  for (const ExportedTensor& tensor : tensors_)
    header.add(records_.emplace_back(record_of(tensor, type)));
  header_ = header.bytes();
  tensor_bytes_ = header.tensor_bytes();

  const auto settings = conversion.side_files.find("generation_config.json");
  modelfile_ = modelfile_text({name, tokenizer, chat, all_end_tokens(tokenizer, chat, config),
                               settings == conversion.side_files.end() ? "" : settings->second});
}

void GgufExport::write(const ByteSink& sink) const {
  constexpr int64_t kBandElements = 1 << 20;
  sink(header_);
  std::vector<float> band;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const auto& [name, values, edit, rows_at_once, matrices] = tensors_[i];
    const int64_t rows = values.shape().rows(), columns = values.shape().columns();
    const int64_t step = round_up(ceil_div(kBandElements, columns), rows_at_once);
    for (int64_t row = 0; row < rows; row += step) {
      band.resize(std::min(step, rows - row) * columns);
      values.read_floats({row, std::min(row + step, rows)}, band.data());
      for (int64_t at = 0; edit && at < std::ssize(band); at += rows_at_once * columns)
        edit(std::span(band).subspan(at, rows_at_once * columns));
      const std::optional<std::string> bytes = encode_as(records_[i].type, band);
      if (!bytes) {
        fail("{} has a value that is not finite in {}; add --bf16, unless the weights are damaged",
             name, name_of(records_[i].type));
      }
      sink(*bytes);
    }
    sink(GgufHeader::padding(records_[i].bytes().value()));
  }
}

}  // namespace megalith
