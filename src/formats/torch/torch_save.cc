#include "formats/torch/torch_save.h"

#include <bit>

#include "base/strings.h"
#include "formats/packed.h"
#include "formats/torch/torch_file.h"

namespace megalith {
namespace pickled {

std::string none() { return "N"; }
std::string boolean(bool value) { return value ? "\x88" : "\x89"; }
std::string integer(int64_t value) { return "\x8a\x08" + packed(value); }

std::string real(double value) {
  return fmt::format("G{}", packed(__builtin_bswap64(std::bit_cast<uint64_t>(value))));
}

std::string text(std::string_view value) {
  return fmt::format("X{}{}", packed(uint32_t(value.size())), value);
}

std::string global(std::string_view name) {
  const size_t dot = name.rfind('.');
  return fmt::format("c{}\n{}\n", name.substr(0, dot), name.substr(dot + 1));
}

std::string tuple(const std::vector<std::string>& items) {
  return fmt::format("({}t", join(items, ""));
}

std::string list(const std::vector<std::string>& items) {
  return fmt::format("]({}e", join(items, ""));
}

std::string dict(const Dict& entries) {
  std::string opcodes = "}(";
  for (const auto& [name, value] : entries) opcodes += text(name) + value;
  return opcodes + "u";
}

std::string object(std::string_view type, const Dict& attributes) {
  return global(type) + ")\x81" + dict(attributes) + "b";
}

std::string tensor(size_t storage, DType type, const std::vector<int64_t>& shape) {
  std::vector<std::string> sizes(shape.size()), strides(shape.size());
  int64_t elements = 1;
  for (size_t i = shape.size(); i-- > 0; elements *= shape[i]) {
    sizes[i] = integer(shape[i]);
    strides[i] = integer(elements);
  }
  const std::string id = tuple({text("storage"), global(torch_type(type).storage),
                                text(std::to_string(storage)), text("cpu"), integer(elements)});
  const std::string no_hooks = global("collections.OrderedDict") + ")R";
  return global("torch._utils._rebuild_tensor_v2") +
         tuple({id + "Q", integer(0), tuple(sizes), tuple(strides), boolean(false), no_hooks}) +
         "R";
}

std::string whole(const std::string& value) { return "\x80\x02" + value + "."; }

}  // namespace pickled

void write_torch_file(const ByteSink& file, const std::string& pickle, size_t storages,
                      const std::function<void(size_t, const ByteSink&)>& storage) {
  ZipWriter zip(file);
  zip.add("archive/data.pkl", [&](const ByteSink& sink) { sink(pickle); });
  zip.add("archive/byteorder", [](const ByteSink& sink) { sink("little"); });
  for (size_t i = 0; i < storages; ++i) {
    zip.add(fmt::format("archive/data/{}", i), [&](const ByteSink& sink) { storage(i, sink); });
  }
  zip.add("archive/version", [](const ByteSink& sink) { sink("3\n"); });
  zip.finish();
}

}  // namespace megalith
