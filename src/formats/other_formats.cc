#include "formats/other_formats.h"

#include <unistd.h>

#include "base/error.h"
#include "base/strings.h"

namespace megalith {
namespace {

struct Format {
  std::string_view name;
  std::string_view magic;
  size_t offset = 0;
  std::string_view ending;  // For a format that has no magic.

  bool fits(const fs::path& path, std::string_view bytes) const {
    if (magic.empty()) return lower_case(path.extension()) == ending;
    return bytes.size() > offset && bytes.substr(offset).starts_with(magic);
  }
};

constexpr Format kWeights[] = {
    {"a GGUF file", "GGUF"},
    {"a GGML file", "lmgg"},
    {"a GGML file", "fmgg"},
    {"a GGML file", "tjgg"},
    {"an HDF5 file", "\x89HDF\r\n"},
    {"a NumPy array", "\x93NUMPY"},
    {"a TensorFlow Lite model", "TFL3", 4},
    {"an ExecuTorch program", "ET12", 4},
    {.name = "an ONNX model", .ending = ".onnx"},
    {.name = "a Flax checkpoint", .ending = ".msgpack"},
    {.name = "a TensorFlow graph", .ending = ".pb"},
    {.name = "a Core ML model", .ending = ".mlmodel"},
};

constexpr Format kArchives[] = {
    {"compressed with gzip", "\x1F\x8B\x08"},
    {"compressed with zstd", "\x28\xB5\x2F\xFD"},
    {"compressed with xz", "\xFD\x37zXZ"},
    {"compressed with bzip2", "1AY&SY", 4},
    {"compressed with LZ4", "\x04\x22\x4D\x18"},
    {"compressed with zlib", "\x78\x5E"},  // As joblib writes it.
    {"compressed with zlib", "\x78\x9C"},
    {"a 7z archive", "7z\xBC\xAF\x27\x1C"},
    {"a tar archive", "ustar", 257},
};

void refuse_among(std::span<const Format> formats, std::string_view way_out, const fs::path& path,
                  std::string_view bytes) {
  for (const Format& format : formats) {
    if (!format.fits(path, bytes)) continue;
    throw Error(Status::kRefused, cause::kCheckpointNotLoaded,
                fmt::format("{} is {}, which Megalith does not load; {}", on_one_line(path),
                            format.name, way_out));
  }
}

constexpr std::string_view kUseAnother = "use the model's safetensors or PyTorch files";

}  // namespace

void refuse_other_format(const fs::path& path, std::string_view bytes) {
  refuse_among(kArchives, "unpack it first", path, bytes);
  refuse_among(kWeights, kUseAnother, path, bytes);
}

void refuse_other_weights_in(const fs::path& folder) {
  for (const std::string& name : names_in(folder)) {
    const fs::path path = folder / name;
    if (access(path.c_str(), R_OK) == 0 && fs::is_regular_file(path))
      refuse_among(kWeights, kUseAnother, path, MappedFile(path).bytes());
  }
}

}  // namespace megalith
