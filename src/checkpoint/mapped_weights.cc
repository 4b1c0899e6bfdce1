#include "checkpoint/mapped_weights.h"

#include "base/progress.h"
#include "tensor/arena.h"

namespace megalith {
namespace {

void touch(std::string_view bytes) {
  constexpr size_t kSmallestPage = 4096;
  for (size_t at = 0; at < bytes.size(); at += kSmallestPage) {
    [[maybe_unused]] const volatile char byte = bytes[at];
  }
}

}  // namespace

MappedWeights::MappedWeights(const Weights& weights, const ParamTable& table, DType type,
                             Backend& backend) {
  if (!backend.shares_host_memory()) return;
  const auto lay_out = [&](Arena copies) {
    entries_.clear();
    mapped_bytes_ = 0;
    for (const Param param : table.all()) {
      const LazyTensor& values = weights[param.index];
      if (values.shape().rank() != 2 || values.is_quantized() ||
          (type != DType::kF32 && type != values.type()))
        continue;
      const std::string_view stored = values.as_stored();
      const Tensor copy = stored.empty() ? copies.take(values.type(), values.shape()) : Tensor();
      const std::string& name = table[param].name;
      tensors_[name] = copy ? ConstTensor(copy)
                            : ConstTensor(uintptr_t(stored.data()), values.type(), values.shape(),
                                          Memory::kDevice);
      // Of an embedding that is not the head too, only the rows of the text's tokens are read.
      const bool is_head = name == "tokens.weight" && !table.find("head.weight");
      entries_.push_back({values, copy, is_head || !name.ends_with("tokens.weight")});
      mapped_bytes_ += std::ssize(stored);
    }
    return copies.used();
  };
  copies_ = backend.allocate(lay_out(Arena::counting(Memory::kDevice)), Memory::kDevice);
  lay_out(Arena(copies_.tensor()));
}

void MappedWeights::load() const {
  Progress progress("loading", mapped_bytes() + copied_bytes(), {.bytes = true});
  int64_t done = 0;
  // The copies go first, since reading one evicts its neighbours' pages too.
  for (const Entry& entry : entries_) {
    if (!entry.copy) continue;
    entry.values.read({0, entry.copy.rows()}, {0, entry.copy.columns()}, entry.copy.data<char>());
    progress.update(done += entry.copy.bytes());
  }
  for (const Entry& entry : entries_) {
    const std::string_view stored = entry.values.as_stored();
    if (entry.read_whole) touch(stored);
    progress.update(done += std::ssize(stored));
  }
}

}  // namespace megalith
