#include "train/dpo/reference.h"

#include <cstring>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "data/examples/packing.h"
#include "io/untrusted.h"

namespace megalith {
namespace {

class WithReference final : public Dataset {
 public:
  WithReference(const Dataset& data, std::span<const float> values)
      : data_(data), values_(values) {}

  int64_t size() const override { return data_.size(); }
  int64_t samples_per_epoch() const override { return data_.samples_per_epoch(); }
  void read(int64_t index, const Sample& sample) const override {
    data_.read(index, sample);
    for (SamplePair& pair : *sample.pairs)
      std::ranges::copy(values_.subspan(2 * pair.id, 2), pair.reference);
  }

 private:
  const Dataset& data_;
  std::span<const float> values_;
};

}  // namespace

ReferenceLogProbs::ReferenceLogProbs(const Job& job) : job_(job) {
  Hasher hasher;
  for (size_t split = 0; split < 3; ++split) {
    starts_[split + 1] = starts_[split];
    if (!job.examples[split]) continue;
    const ExampleList& list = job.examples[split]->examples();
    for (const ExampleRef& ref : list.refs)
      hasher.add(fmt::format("{} {} {} ", split, list.files[ref.file]->notes().digest, ref.index));
    starts_[split + 1] += 2 * list.refs.size();
  }
  identity_ = hasher.digest().xxh3 + "\n";
  values_.resize(starts_[3]);
  if (!job.resumes()) return;

  const auto refuse_resume = [&](std::string_view why) {
    refuse(
        "{} {}, and only the weights that the run began from could make it again; add --finetune "
        "--objective dpo "
        "to start a new run, with these weights as its reference",
        (job.source->folder() / kReferenceName).string(), why);
  };
  const auto& files = job.source->manifest()->files;
  const fs::path path = job.source->folder() / kReferenceName;
  const auto saved = files.find(std::string(kReferenceName));
  if (saved == files.end() || !fs::exists(path)) refuse_resume("is missing");
  const MappedFile file = map_untrusted(path);
  if (FileDigest::of(file.bytes()) != saved->second) refuse_resume("does not match its checksum");
  if (!file.bytes().starts_with(identity_) ||
      file.bytes().size() != identity_.size() + values_.size() * sizeof(float))
    refuse_resume("is for other training, validation or test pairs");
  std::memcpy(values_.data(), file.bytes().data() + identity_.size(),
              values_.size() * sizeof(float));
}

bool ReferenceLogProbs::compute(StepRunner& runner, const Mesh& mesh) {
  if (job_.resumes()) return true;
  const Stopwatch clock;
  const int64_t batch = runner.shape().global_batch;
  for (size_t split = 0; split < 3; ++split) {
    if (!job_.examples[split]) continue;
    // Each pair is in one of the first rows, which are the first epoch's.
    const int64_t rows = job_.examples[split]->rows();
    const std::unique_ptr<Dataset> data =
        job_.examples[split]->serve({.seed = job_.recipe.seed, .on_gpu = job_.on_gpu()});
    Progress progress(fmt::format("scoring the {} pairs for the reference", kSplitNames[split]),
                      rows);
    for (int64_t done = 0; done < rows; done += batch) {
      runner.load_batch(*data, done, std::min(batch, rows - done));
      runner.queue_loss();
      runner.finish();
      if (runner.consensus().signal()) return false;
      if (mesh.place().tensor.index == 0) runner.pairs().copy_log_probs(of(split));
      progress.update(std::min(rows, done + batch));
    }
  }
  // One rank has each value, and the others have zeros.
  mesh.world().host().run(
      collective::AllReduce{Tensor::on_host(values_.data(), DType::kF32, std::ssize(values_))});
  info("the reference: the starting weights scored {} in {:.1f} s",
       count_of(std::ssize(values_) / 2, "pair"), clock.seconds());
  return true;
}

std::unique_ptr<Dataset> ReferenceLogProbs::attach(Split split, const Dataset& data) const {
  return std::make_unique<WithReference>(data, std::span(values_).subspan(starts_[size_t(split)]));
}

std::string ReferenceLogProbs::file() const {
  return identity_ + std::string(as_chars(std::span(values_)));
}

}  // namespace megalith
