#include "formats/gguf.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/arithmetic.h"
#include "formats/packed.h"
#include "tensor/dtype.h"

namespace megalith {
namespace {

constexpr int64_t kGgufAlignment = 32;

enum class GgufValue : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kReal32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kReal64
};

struct GgmlLayout {
  uint32_t type;
  std::string_view name;
  int64_t block, bytes;
};

constexpr GgmlLayout kGgmlLayouts[] = {
    {0, "F32", 1, 4},         {1, "F16", 1, 2},         {2, "Q4_0", 32, 18},
    {3, "Q4_1", 32, 20},      {6, "Q5_0", 32, 22},      {7, "Q5_1", 32, 24},
    {8, "Q8_0", 32, 34},      {10, "Q2_K", 256, 84},    {11, "Q3_K", 256, 110},
    {12, "Q4_K", 256, 144},   {13, "Q5_K", 256, 176},   {14, "Q6_K", 256, 210},
    {16, "IQ2_XXS", 256, 66}, {17, "IQ2_XS", 256, 74},  {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},   {20, "IQ4_NL", 32, 18},   {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},   {23, "IQ4_XS", 256, 136}, {24, "I8", 1, 1},
    {25, "I16", 1, 2},        {26, "I32", 1, 4},        {27, "I64", 1, 8},
    {28, "F64", 1, 8},        {29, "IQ1_M", 256, 56},   {30, "BF16", 1, 2},
    {34, "TQ1_0", 256, 54},   {35, "TQ2_0", 256, 66},   {39, "MXFP4", 32, 17}};

const GgmlLayout* ggml_layout(GgmlType type) {
  const auto* found = std::ranges::find(kGgmlLayouts, uint32_t(type), &GgmlLayout::type);
  return found == std::end(kGgmlLayouts) ? nullptr : found;
}

template <typename T>
constexpr GgufValue kGgufValueOf = std::is_same_v<T, std::string> ? GgufValue::kString
                                   : std::is_same_v<T, bool>      ? GgufValue::kBool
                                   : std::is_same_v<T, float>     ? GgufValue::kReal32
                                   : std::is_signed_v<T>          ? GgufValue::kI32
                                                                  : GgufValue::kU32;

template <typename T>
std::string gguf_bytes(const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    return packed(uint64_t{value.size()}) + value;
  } else {
    return packed(value);
  }
}

// As in ggml, the codes come from the scale before it is rounded to fp16.
bool append_q8_block(std::span<const float> block, std::string& bytes) {
  float largest = 0;
  for (const float value : block) largest = std::max(largest, std::abs(value));
  const float scale = largest / 127, inverse = std::isinf(1 / scale) ? 0 : 1 / scale;
  bytes += packed(to_f16(scale));
  for (const float value : block) bytes += char(int8_t(std::round(value * inverse)));
  return std::isfinite(from_f16(to_f16(scale)));
}

class GgufReader {
 public:
  GgufReader(std::string_view bytes, const std::string& origin)
      : size_(bytes.size()), rest_(bytes), origin_(origin) {}

  GgufContents read() {
    constexpr uint64_t kMostEntries = 1 << 20;
    if (take(4) != kGgufMagic) damaged("it has no GGUF header");
    if (const auto version = number<uint32_t>(); version != 2 && version != 3) {
      throw Error(
          Status::kRefused, cause::kCheckpointNotLoaded,
          fmt::format("{} is not little-endian GGUF of version 2 or 3; convert it again", origin_));
    }
    const auto tensors = number<uint64_t>(), keys = number<uint64_t>();
    if (std::max(tensors, keys) > kMostEntries) damaged("it claims too many entries");
    Json metadata = Json::object();
    for (uint64_t i = 0; i < keys; ++i) {
      const std::string key(text());
      metadata[key] = value(number<GgufValue>());
    }
    const Json alignment = metadata.value("general.alignment", Json(uint64_t{kGgufAlignment}));
    if (!alignment.is_number_unsigned() || alignment == 0 || alignment > 1 << 30)
      damaged("its alignment is impossible");

    GgufContents contents{dump_json(metadata)};
    uint64_t end = 0;
    for (uint64_t i = 0; i < tensors; ++i) {
      const GgufTensor& tensor = contents.tensors.emplace_back(record());
      end =
          std::max(end, std::min<uint64_t>(number<uint64_t>(), size_) + tensor.bytes().value_or(0));
    }
    if (tensors > 0 &&
        round_up(int64_t(size_ - rest_.size()), alignment.get<int64_t>()) + end > size_)
      damaged("it ends before its last tensor does");
    return contents;
  }

 private:
  GgufTensor record() {
    GgufTensor tensor{std::string(text())};
    const auto rank = number<uint32_t>();
    if (rank > 4) damaged("a tensor has over four dimensions");
    double elements = 1;
    for (uint32_t i = 0; i < rank; ++i) {
      const auto size = number<uint64_t>();
      if ((elements *= double(std::max<uint64_t>(size, 1))) > 0x1p48)
        damaged("a tensor is impossibly large");
      tensor.shape.insert(tensor.shape.begin(), int64_t(size));
    }
    tensor.type = GgmlType(number<uint32_t>());
    return tensor;
  }

  Json value(GgufValue type, bool is_item = false) {
    switch (type) {
      case GgufValue::kU8:
        return number<uint8_t>();
      case GgufValue::kI8:
        return number<int8_t>();
      case GgufValue::kU16:
        return number<uint16_t>();
      case GgufValue::kI16:
        return number<int16_t>();
      case GgufValue::kU32:
        return number<uint32_t>();
      case GgufValue::kI32:
        return number<int32_t>();
      case GgufValue::kU64:
        return number<uint64_t>();
      case GgufValue::kI64:
        return number<int64_t>();
      case GgufValue::kReal32:
        return number<float>();
      case GgufValue::kReal64:
        return number<double>();
      case GgufValue::kBool:
        return number<uint8_t>() != 0;
      case GgufValue::kString:
        return text();
      default:
        if (type != GgufValue::kArray || is_item) damaged("a key has an unknown type");
        return list();
    }
  }

  Json list() {
    constexpr uint64_t kLongestShown = 128, kMostShown = 1 << 20;
    const auto type = number<GgufValue>();
    const auto length = number<uint64_t>();
    const bool is_shown = length <= kLongestShown && (shown_ += length) <= kMostShown;
    Json items = Json::array();
    for (uint64_t i = 0; i < length; ++i) {
      Json item = value(type, /*is_item=*/true);
      if (is_shown) items.push_back(std::move(item));
    }
    return is_shown ? items : Json{{"length", length}};
  }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) damaged("it ends inside its header");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }
  template <typename T>
  T number() {
    return unpacked<T>(take(sizeof(T)), 0);
  }
  std::string_view text() { return take(number<uint64_t>()); }

  [[noreturn]] void damaged(std::string_view why) const {
    throw Error(Status::kRefused, cause::kCheckpointCorrupt,
                fmt::format("{} is damaged: {}; copy or convert it again", origin_, why));
  }

  size_t size_;
  std::string_view rest_;
  const std::string& origin_;
  uint64_t shown_ = 0;
};

}  // namespace

std::string_view name_of(GgmlType type) {
  return ggml_layout(type) ? ggml_layout(type)->name : "unknown";
}

std::optional<int64_t> GgufTensor::bytes() const {
  const GgmlLayout* layout = ggml_layout(type);
  int64_t elements = 1;
  for (const int64_t size : shape) elements *= size;
  return layout ? std::optional(elements / layout->block * layout->bytes) : std::nullopt;
}

template <typename T>
void GgufHeader::set(const std::string& key, const T& value) {
  keys_ += gguf_bytes(key) + packed(kGgufValueOf<T>) + gguf_bytes(value);
  ++key_count_;
}

template <typename T>
void GgufHeader::set_list(const std::string& key, const std::vector<T>& values) {
  keys_ += gguf_bytes(key) + packed(GgufValue::kArray, kGgufValueOf<T>, uint64_t{values.size()});
  for (const auto& value : values) keys_ += gguf_bytes<T>(value);
  ++key_count_;
}

template void GgufHeader::set(const std::string&, const uint32_t&);
template void GgufHeader::set(const std::string&, const float&);
template void GgufHeader::set(const std::string&, const bool&);
template void GgufHeader::set(const std::string&, const std::string&);
template void GgufHeader::set_list(const std::string&, const std::vector<int32_t>&);
template void GgufHeader::set_list(const std::string&, const std::vector<float>&);
template void GgufHeader::set_list(const std::string&, const std::vector<bool>&);
template void GgufHeader::set_list(const std::string&, const std::vector<std::string>&);

void GgufHeader::add(const GgufTensor& tensor) {
  records_ += gguf_bytes(tensor.name) + packed(uint32_t(tensor.shape.size()));
  for (auto size = tensor.shape.rbegin(); size != tensor.shape.rend(); ++size)
    records_ += packed(*size);
  records_ += packed(tensor.type, offset_);
  offset_ += round_up(tensor.bytes().value(), kGgufAlignment);
  ++tensor_count_;
}

std::string GgufHeader::padding(int64_t bytes) {
  std::string zeros(round_up(bytes, kGgufAlignment) - bytes, '\0');
  return zeros;
}

std::string GgufHeader::bytes() const {
  const std::string header =
      std::string(kGgufMagic) + packed(uint32_t{3}, tensor_count_, key_count_) + keys_ + records_;
  return header + padding(std::ssize(header));
}

std::optional<std::string> encode_as(GgmlType type, std::span<const float> values) {
  const float limit = type == GgmlType::kF16 ? 65520 : 0x1.FEp127F;  // These round to infinity.
  if (!std::ranges::all_of(values, [&](float value) { return std::abs(value) < limit; }))
    return std::nullopt;
  if (type == GgmlType::kF32) return std::string(as_chars(values));
  if (type != GgmlType::kQ8_0) {
    std::vector<uint16_t> halves(values.size());
    std::ranges::transform(values, halves.begin(), [&](float value) {
      return type == GgmlType::kF16 ? to_f16(value) : to_bf16(value);
    });
    return std::string(as_chars(std::span(halves)));
  }
  std::string bytes;
  for (size_t at = 0; at < values.size(); at += kQ8Block) {
    if (!append_q8_block(values.subspan(at, kQ8Block), bytes)) return std::nullopt;
  }
  return bytes;
}

GgufContents read_gguf(std::string_view bytes, const std::string& origin) {
  return GgufReader(bytes, origin).read();
}

}  // namespace megalith
