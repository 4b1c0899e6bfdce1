#include "train/amax_history.h"

#include <cstring>

#include "formats/safetensors.h"

namespace megalith {

AmaxHistory::AmaxHistory(const Model& model) : model_(model), queue_(model.workspace().queue()) {
  const std::optional<Fp8Settings>& fp8 = model.fp8();
  if (!fp8 || fp8->recipe != Fp8Recipe::kDelayed) return;
  const int64_t tensors = DelayedAmax::kPerWeight * std::ssize(model.params().table().fp8_params());
  Arena& arena = model.workspace().state;
  seen_ = arena.take(DType::kF32, tensors);
  amax_ = arena.take(DType::kF32, tensors);
  history_ = arena.take(DType::kF32, {fp8->history_length, tensors});
  for (const Tensor tensor : {seen_, history_}) queue_.run(op::Fill{tensor});
}

void AmaxHistory::queue_update() {
  if (!history_) return;
  model_.mesh().all().run(collective::AllReduce{seen_, /*maximum=*/true}, queue_);
  queue_amax();
}

void AmaxHistory::queue_amax() {
  const Fp8Settings& fp8 = model_.fp8().value();
  queue_.run(op::UpdateAmax{.seen = seen_,
                            .history = history_,
                            .amax = amax_,
                            .window = fp8.most_recent ? 1 : fp8.history_length,
                            .headroom = std::ldexp(1.0F, int(fp8.margin))});
  has_entries_ = true;
}

std::vector<std::string> AmaxHistory::names() const {
  const ParamTable& table = model_.params().table();
  std::vector<std::string> names;
  for (const Param weight : table.fp8_params()) {
    const std::string layer = table[weight].name.substr(0, table[weight].name.rfind('.'));
    names.insert(names.end(), {layer + ".input", layer + ".grad_output"});
  }
  return names;
}

std::string AmaxHistory::save() const {
  if (!has_entries_) return {};
  std::vector<float> entries(history_.size());
  queue_.run(op::Copy{history_, Tensor::on_host(entries.data(), DType::kF32, history_.shape())});
  queue_.wait();

  std::vector<TensorHeading> headings;
  for (const std::string& name : names())
    headings.push_back({name, DType::kF32, {history_.rows()}});
  std::string file = plan_tensor_files("", headings, INT64_MAX).files.at(0).header;
  for (int64_t tensor = 0; tensor < history_.columns(); ++tensor) {
    for (int64_t step = 0; step < history_.rows(); ++step)
      file.append(reinterpret_cast<const char*>(&entries[step * history_.columns() + tensor]),
                  sizeof(float));
  }
  return file;
}

bool AmaxHistory::load(const StoredTensors& stored) {
  if (!history_) return true;
  std::vector<float> entries(history_.size());
  for (int64_t tensor = 0; const std::string& name : names()) {
    const auto found = stored.find(name);
    if (found == stored.end() || found->second.type != DType::kF32) return false;
    const std::string_view bytes = found->second.bytes;
    for (int64_t step = 0; step < std::min(history_.rows(), std::ssize(bytes) / 4); ++step)
      std::memcpy(&entries[step * history_.columns() + tensor], &bytes[4 * step], sizeof(float));
    ++tensor;
  }
  queue_.run(op::Copy{Tensor::on_host(entries.data(), DType::kF32, history_.shape()), history_});
  queue_amax();
  queue_.wait();
  return true;
}

}  // namespace megalith
