#include "formats/safetensors.h"

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/strings.h"
#include "formats/other_formats.h"
#include "formats/packed.h"
#include "formats/torch/torch_file.h"
#include "io/json.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

constexpr size_t kLongestTensorName = 1 << 10, kMostAxes = 64;

std::vector<int64_t> sizes(const JsonObject& entry, const std::string& key, const fs::path& path) {
  if (const size_t count = entry.array(key).size(); count > kMostAxes) {
    refuse(
        "{} has {} numbers in a tensor's {}, and the limit is {} axes; save it without that tensor",
        path.string(), count, key, kMostAxes);
  }
  std::vector<int64_t> values;
  for (const Json& value : entry.array(key)) {
    if (!value.is_number_unsigned() || value.get<uint64_t>() > 1ULL << 56) {
      damaged_file(path, fmt::format("has {:.40} in a tensor's {}", dump_json(value), key));
    }
    values.push_back(value.get<int64_t>());
  }
  return values;
}

bool fits(const StoredTensor& tensor, int64_t bytes) {
  const auto elements = elements_in(tensor.shape);
  if (!elements) return false;
  return tensor.type ? *elements * size_of(*tensor.type) == bytes : *elements <= 8 * bytes;
}

uint64_t header_length(std::string_view bytes) {
  return bytes.size() > 8 ? unpacked<uint64_t>(bytes, 0) : 0;
}

std::string_view header_of(const MappedFile& file) {
  const std::string_view bytes = file.bytes();
  if (!is_safetensors(bytes)) {
    refuse_other_format(file.path(), bytes);
    damaged_file(file.path(), "is not a safetensors file");
  }
  const uint64_t length = header_length(bytes);
  if (length > bytes.size() - 8) damaged_file(file.path(), "is cut short inside its header");
  if (length > uint64_t{kLargestSmallFile}) {
    refuse("{} has a header of {}, and the limit is {}; save the model in shards",
           file.path().string(), human_bytes(int64_t(length)), human_bytes(kLargestSmallFile));
  }
  return bytes.substr(8, length);
}

StoredTensors read_safetensors(const std::shared_ptr<const MappedFile>& file) {
  const fs::path& path = file->path();
  const std::string_view text = header_of(*file), data = file->bytes().substr(8 + text.size());
  StoredTensors tensors;
  const Json header = parse_json(text, "the header of " + path.string());
  const JsonObject entries(header, path.string());
  for (const auto& item : header.items()) {
    const std::string& name = item.key();
    if (name == "__metadata__") continue;
    if (name.size() > kLongestTensorName)
      damaged_file(path,
                   fmt::format("has a tensor's name of {} bytes", human_count(std::ssize(name))));
    const JsonObject entry = entries.object(name);
    StoredTensor tensor{.type_name = entry.get<std::string>("dtype"),
                        .shape = sizes(entry, "shape", path),
                        .file = file};
    for (const DType type : {DType::kF32, DType::kBF16, DType::kF16}) {
      if (torch_type(type).name == tensor.type_name) tensor.type = type;
    }
    const std::vector<int64_t> range = sizes(entry, "data_offsets", path);
    if (range.size() != 2 || range[0] > range[1] || !fits(tensor, range[1] - range[0])) {
      damaged_file(path, fmt::format("gives {} a place that does not fit its shape", name));
    }
    if (range[1] > std::ssize(data)) {
      damaged_file(path, fmt::format("is cut short: it has {} bytes of data, and {} ends at {}",
                                     human_count(std::ssize(data)), name, human_count(range[1])));
    }
    tensor.bytes = data.substr(range[0], range[1] - range[0]);
    tensors[name] = std::move(tensor);
  }
  return tensors;
}

}  // namespace

bool is_safetensors(std::string_view bytes) {
  constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.
  const uint64_t length = header_length(bytes);
  return length >= 2 && length <= kLargestHeader && bytes[8] == '{';
}

std::optional<fs::path> TensorFiles::find(const fs::path& folder, const std::string& stem) {
  for (const char* ending : {".safetensors", ".safetensors.index.json"}) {
    if (fs::exists(folder / (stem + ending))) return folder / (stem + ending);
  }
  return std::nullopt;
}

std::set<std::string> shards_in_index(const fs::path& index) {
  const Json json = read_json(index);
  const JsonObject shard_of = JsonObject(json, index).object("weight_map");
  std::set<std::string> shards;
  for (const auto& entry : shard_of.json().items()) {
    const auto shard = shard_of.get<std::string>(entry.key());
    if (!stays_in_folder(shard)) {
      damaged_file(index, fmt::format("names the shard \"{:.200}\", which is outside its folder",
                                      on_one_line(shard)));
    }
    shards.insert(shard);
  }
  return shards;
}

TensorFiles::TensorFiles(const fs::path& path) : path_(path) {
  if (path.extension() != ".json") {
    add_file(path);
    return;
  }
  for (const std::string& shard : shards_in_index(path)) add_file(path.parent_path() / shard);
}

void TensorFiles::add_file(const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(map_untrusted(path));
  StoredTensors more;
  if (path.extension() == ".safetensors" || is_safetensors(file->bytes())) {
    more = read_safetensors(file);
  } else {
    const TorchFile pickled(file, std::nullopt, nullptr);
    more = pickled.tensors(pickled.root());
  }
  tensors_.merge(more);
  if (!more.empty()) {
    damaged_file(path, fmt::format("holds {}, and so does another shard", more.begin()->first));
  }
}

TensorFilesPlan plan_tensor_files(const std::string& stem,
                                  const std::vector<TensorHeading>& tensors, int64_t file_bytes,
                                  const StoredTensors* copied) {
  struct Shard {
    Json header = {{"__metadata__", {{"format", "pt"}}}};
    std::vector<std::string> names;
    int64_t bytes = 0;

    void add(const std::string& name, std::string_view type, const std::vector<int64_t>& shape,
             int64_t size) {
      header[name] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {bytes, bytes + size}}};
      names.push_back(name);
      bytes += size;
    }
  };
  std::vector<Shard> shards(1);
  for (const TensorHeading& tensor : tensors) {
    const int64_t bytes = elements_in(tensor.shape).value() * size_of(tensor.type);
    if (shards.back().bytes > 0 && shards.back().bytes + bytes > file_bytes) shards.emplace_back();
    shards.back().add(tensor.name, torch_type(tensor.type).name, tensor.shape, bytes);
  }

  TensorFilesPlan plan{.index_name = stem + ".safetensors.index.json"};
  Json shard_of;
  int64_t total = 0;
  const auto file_of = [&](const Shard& shard, const std::string& name) {
    std::string header = dump_json(shard.header);
    header.resize(round_up(std::ssize(header) + 8, 256) - 8, ' ');  // Aligns the data.
    for (const std::string& tensor : shard.names) shard_of[tensor] = name;
    total += shard.bytes;
    return TensorFilesPlan::File{name, packed(uint64_t{header.size()}) + header,
                                 shard.names.size()};
  };
  for (const Shard& shard : shards)
    plan.files.push_back(file_of(shard, fmt::format("{}-{:05}-of-{:05}.safetensors", stem,
                                                    plan.files.size() + 1, shards.size())));
  if (copied && !copied->empty()) {
    Shard shard;
    for (const auto& [name, tensor] : *copied)
      shard.add(name, tensor.type_name, tensor.shape, std::ssize(tensor.bytes));
    plan.copies = file_of(shard, stem + "-copied.safetensors");
  }
  const Json index = {{"metadata", {{"total_size", total}}}, {"weight_map", shard_of}};
  plan.index = dump_json(index, 2) + "\n";
  return plan;
}

int64_t bytes_in(const StoredTensors& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += std::ssize(tensor.bytes);
  return bytes;
}

void stream_tensors(const StoredTensors& tensors, const ByteSink& sink) {
  constexpr size_t kPiece = 16 << 20;
  for (const auto& [name, tensor] : tensors) {
    for (size_t at = 0; at < tensor.bytes.size(); at += kPiece) {
      sink(tensor.bytes.substr(at, kPiece));
      if (tensor.file) tensor.file->evict(tensor.bytes.substr(at, kPiece));
    }
  }
}

}  // namespace megalith
