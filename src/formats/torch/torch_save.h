// Writes what torch.load reads.
#pragma once

#include "formats/stored_tensor.h"

namespace megalith {

// Each gives the opcodes that leave one value on a pickle's stack, so they nest like the values.
namespace pickled {

using Dict = std::vector<std::pair<std::string, std::string>>;  // Names, and pickled values.

std::string none();
std::string boolean(bool value);
std::string integer(int64_t value);
std::string real(double value);
std::string text(std::string_view value);
std::string global(std::string_view name);
std::string tuple(const std::vector<std::string>& items);
std::string list(const std::vector<std::string>& items);
std::string dict(const Dict& entries);
std::string object(std::string_view type, const Dict& attributes);
// A dense tensor that is the whole of the storage with this number.
std::string tensor(size_t storage, DType type, const std::vector<int64_t>& shape);

std::string whole(const std::string& value);  // A pickle of it.

}  // namespace pickled

// `storage(i, sink)` passes the bytes of the storage i to the sink.
void write_torch_file(const ByteSink& file, const std::string& pickle, size_t storages,
                      const std::function<void(size_t, const ByteSink&)>& storage);

}  // namespace megalith
