#include "checkpoint/megatron/chunks.h"

#include "base/strings.h"

namespace megalith {
namespace {

// The chunk as a matrix or a vector, without the axis of layers if it has one.
StoredTensor layer_of(StoredTensor chunk, int64_t layer) {
  if (chunk.type) chunk.bytes.remove_prefix(layer * chunk.strides[0] * size_of(*chunk.type));
  chunk.shape.erase(chunk.shape.begin());
  chunk.strides.erase(chunk.strides.begin());
  return chunk;
}

// With every chunk inside the tensor, they cover it if none overlap and their sizes add up.
bool covers(const DistFolder::Tensor& tensor) {
  constexpr size_t kMaxChunks = 1 << 15;
  int64_t left = elements_in(tensor.shape).value_or(0);
  if (left == 0 || tensor.chunks.size() > kMaxChunks) return false;
  for (const DistFolder::Chunk& a : tensor.chunks) {
    left -= elements_in(a.sizes).value();
    for (const DistFolder::Chunk* b = tensor.chunks.data(); b != &a; ++b) {
      bool overlap = true;
      for (size_t i = 0; overlap && i < a.sizes.size(); ++i) {
        overlap =
            a.offsets[i] < b->offsets[i] + b->sizes[i] && b->offsets[i] < a.offsets[i] + a.sizes[i];
      }
      if (overlap) return false;
    }
  }
  return left == 0;
}

// Layers of one shape are stacked on a leading axis, under a name that has no layer number. So are
// a layer's experts.
class Layers {
 public:
  Layers(const std::string& name, const std::vector<int64_t>& sizes, const std::string& origin)
      : name_(name),
        origin_(origin),
        at_(name.find(kWord)),
        stacked_(at_ != std::string::npos && !std::isdigit(uint8_t(name[at_ + kWord.size()]))),
        leading_(size_t(stacked_) + size_t(contains(name, kExperts))) {
    const size_t rank = sizes.size() - leading_;
    const auto is_many = [](int64_t size) { return size > 1 << 12; };
    if ((rank != 1 && rank != 2) ||
        std::ranges::any_of(std::span(sizes).first(leading_), is_many)) {
      not_loaded(
          "{} holds {}, which no model that Megalith reads in this format has a place for; convert "
          "it to Hugging Face's",
          origin, name);
    }
    shape_ = of_one(sizes);
  }

  size_t leading() const { return leading_; }
  Shape of_one(const std::vector<int64_t>& sizes) const {
    return sizes.size() - leading_ == 1 ? Shape(sizes.back())
                                        : Shape(sizes[leading_], sizes.back());
  }

  // `part` is a matrix or a vector that starts at `offsets`.
  void place(const LazyTensor& part, const std::vector<int64_t>& offsets,
             NamedLazyTensors& tensors) const {
    std::string numbered = name_;
    if (const size_t at = numbered.find(kExperts); at != numbered.npos)
      numbered.replace(at, kExperts.size(),
                       fmt::format(".experts.local_experts.{}.", offsets[leading_ - 1]));
    if (stacked_)
      numbered.insert(numbered.find(kWord) + kWord.size(), fmt::format("{}.", offsets[0]));
    LazyTensor& whole = tensors.try_emplace(numbered, shape_).first->second;
    if (whole.shape() != shape_) damaged_file(origin_, fmt::format("holds {} twice", numbered));
    whole.place(part, offsets[leading_], shape_.rank() == 2 ? offsets.back() : 0);
  }

  // Goes through a chunk's leading axes from `axis` on.
  void place_all(const StoredTensor& chunk, std::vector<int64_t> offsets, size_t axis,
                 NamedLazyTensors& tensors) const {
    if (axis == leading_)
      return place({chunk, fmt::format("{}: {}", origin_, name_)}, offsets, tensors);
    for (int64_t index = 0; index < chunk.shape[0]; ++index, ++offsets[axis])
      place_all(layer_of(chunk, index), offsets, axis + 1, tensors);
  }

 private:
  static constexpr std::string_view kWord = "layers.", kExperts = ".experts.experts.";

  std::string name_, origin_;
  size_t at_;
  bool stacked_;
  size_t leading_;
  Shape shape_;
};

void require_covered(const DistFolder::Tensor& tensor, const std::string& name,
                     const std::string& origin) {
  if (!covers(tensor)) damaged_file(origin, fmt::format("has chunks that do not make up {}", name));
}

}  // namespace

void unstack(DistFolder& files, const std::string& name, const DistFolder::Tensor& tensor,
             const std::string& origin, NamedLazyTensors& tensors) {
  const Layers layers(name, tensor.shape, origin);
  require_covered(tensor, name, origin);
  for (const DistFolder::Chunk& chunk : tensor.chunks) {
    if (std::ranges::count(chunk.sizes, 0) == 0)
      layers.place_all(files.read(chunk), chunk.offsets, 0, tensors);
  }
}

FlatCells flat_cells(DistFolder& files, const std::string& name, const DistFolder::Tensor& tensor,
                     const std::string& origin) {
  if (tensor.shape.empty()) not_loaded("{}: {} is a single number", origin, name);
  require_covered(tensor, name, origin);
  FlatCells cells;
  for (const DistFolder::Chunk& chunk : tensor.chunks) {
    if (std::ranges::count(chunk.sizes, 0) > 0) continue;
    if (elements_in(chunk.sizes) != chunk.sizes.back())
      not_loaded("{} has a chunk of {} that is not flat", origin, name);
    StoredTensor stored = files.read(chunk);
    while (stored.shape.size() > 1) stored = layer_of(std::move(stored), 0);
    cells.try_emplace({chunk.offsets.begin(), chunk.offsets.end() - 1}, Shape(tensor.shape.back()))
        .first->second.place({stored, fmt::format("{}: {}", origin, name)}, chunk.offsets.back());
  }
  return cells;
}

void unflatten(DistFolder& files, const std::string& name, const DistFolder::Tensor& tensor,
               const std::vector<int64_t>& shape, const std::string& origin,
               NamedLazyTensors& tensors) {
  const Layers layers(name, shape, origin);
  std::vector<int64_t> box = shape;
  bool fits = tensor.shape.size() == shape.size() + 1;
  for (size_t i = 0; fits && i < box.size(); ++i) {
    fits = tensor.shape[i] > 0 && shape[i] % tensor.shape[i] == 0;
    if (fits) box[i] /= tensor.shape[i];
  }
  if (!fits || elements_in(box) != tensor.shape.back() ||
      layers.of_one(box).size() != tensor.shape.back())
    not_loaded("{} keeps those of {} in another shape than the weight's", origin, name);
  for (const auto& [cell, flat] : flat_cells(files, name, tensor, origin)) {
    std::vector<int64_t> offsets = cell;
    for (size_t i = 0; i < box.size(); ++i) offsets[i] *= box[i];
    layers.place(flat.folded(layers.of_one(box)), offsets, tensors);
  }
}

}  // namespace megalith
