#include "train/objective/dpo.h"

#include <cstring>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "data/examples/packing.h"
#include "io/untrusted.h"

namespace megalith {
namespace {

// A line that identifies the pairs, and then their log-probabilities as little-endian fp32.
constexpr std::string_view kReferenceName = "dpo_reference.dat";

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

struct ReferenceLogProbs {
  // A resumed run reads them from its checkpoint. Otherwise they start as zeros.
  explicit ReferenceLogProbs(const Job& job);

  std::span<float> of(size_t split) {
    return std::span(values).subspan(starts[split], starts[split + 1] - starts[split]);
  }

  std::string identity;
  std::array<size_t, 4> starts{};  // Of each split's values.
  std::vector<float> values;       // [pairs, 2]
};

ReferenceLogProbs::ReferenceLogProbs(const Job& job) {
  Hasher hasher;
  for (size_t split = 0; split < 3; ++split) {
    starts[split + 1] = starts[split];
    if (!job.examples[split]) continue;
    const ExampleList& list = job.examples[split]->examples();
    for (const ExampleRef& ref : list.refs)
      hasher.add(fmt::format("{} {} {} ", split, list.files[ref.file]->notes().digest, ref.index));
    starts[split + 1] += 2 * list.refs.size();
  }
  identity = hasher.digest().xxh3 + "\n";
  values.resize(starts[3]);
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
  if (!file.bytes().starts_with(identity) ||
      file.bytes().size() != identity.size() + values.size() * sizeof(float))
    refuse_resume("is for other training, validation or test pairs");
  std::memcpy(values.data(), file.bytes().data() + identity.size(), values.size() * sizeof(float));
}

class Dpo final : public Objective {
 public:
  Dpo(const Job& job, const Model& model, StepRunner& runner)
      : Objective(job, runner), mesh_(model.mesh()), reference_(job) {
    for (size_t split = 0; split < 3; ++split) {
      if (data_[split])
        data_[split] = &with_reference_[split].emplace(*data_[split], reference_.of(split));
    }
  }

  bool prepare() override;
  std::map<std::string, std::string> files() const override {
    return {{std::string(kReferenceName),
             reference_.identity + std::string(as_chars(std::span(reference_.values)))}};
  }

 private:
  const Mesh& mesh_;
  ReferenceLogProbs reference_;
  std::array<std::optional<WithReference>, 3> with_reference_;
};

bool Dpo::prepare() {
  if (job_.resumes()) return true;
  const Stopwatch clock;
  const int64_t batch = runner_.shape().global_batch;
  for (size_t split = 0; split < 3; ++split) {
    if (!job_.examples[split]) continue;
    // Each pair is in one of the first rows, which are the first epoch's.
    const int64_t rows = job_.examples[split]->rows();
    const std::unique_ptr<Dataset> data =
        job_.examples[split]->serve({.seed = job_.recipe.seed, .on_gpu = job_.on_gpu()});
    Progress progress(fmt::format("scoring the {} pairs for the reference", kSplitNames[split]),
                      rows);
    for (int64_t done = 0; done < rows; done += batch) {
      runner_.load_batch(*data, done, std::min(batch, rows - done));
      runner_.queue_loss();
      runner_.finish();
      if (runner_.consensus().signal()) return false;
      if (StepPairs::reports(mesh_)) runner_.pairs().copy_log_probs(reference_.of(split));
      progress.update(std::min(rows, done + batch));
    }
  }
  // One rank has each value, and the others have zeros.
  mesh_.world().host().run(collective::AllReduce{
      Tensor::on_host(reference_.values.data(), DType::kF32, std::ssize(reference_.values))});
  info("the reference: the starting weights scored {} in {:.1f} s",
       count_of(std::ssize(reference_.values) / 2, "pair"), clock.seconds());
  return true;
}

}  // namespace

std::unique_ptr<Objective> make_dpo(const Job& job, const Model& model, StepRunner& runner) {
  return std::make_unique<Dpo>(job, model, runner);
}

void check_dpo_reference(const Job& job) { const ReferenceLogProbs readable(job); }

}  // namespace megalith
