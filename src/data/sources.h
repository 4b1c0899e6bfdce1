// The data flags, and the corpus that turns them into data sets.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/document_marks.h"
#include "data/order/sample_order.h"
#include "tokenizer/tokenizer.h"

namespace megalith {

// What happens where one document ends and the next begins in a sample. By default, nothing.
struct DocumentRules {
  bool reset_positions = false, reset_attention = false, mask_loss = false;
  std::optional<int64_t> end_token;

  bool any() const { return reset_positions || reset_attention || mask_loss; }
};

// Documents are concatenated and cut anywhere. Examples stay whole and separate.
enum class DataKind { kDocuments, kExamples };

enum class Holdout { kSpread, kTail };
enum class LongExamples { kSkip, kTruncate };

enum class ObjectiveKind { kSft, kDpo, kGrpo };

// The flags that only examples have.
struct ExampleRules {
  static constexpr int64_t kVersion = 2;

  std::string prompt_key, completion_key, messages_key;
  std::vector<std::string> ignored_fields;
  std::string chat_template;       // Empty: the tokenizer's. "none": the plain layout.
  std::string template_variables;  // JSON.
  std::string template_date;       // Empty: today.
  std::optional<Holdout> holdout;  // If not given, spread.
  LongExamples long_examples = LongExamples::kSkip;
  // The version of the rules for reading rows. A resumed run may have an earlier one.
  int64_t version = kVersion;
  bool train_on_prompt = false, no_packing = false;

  std::optional<ObjectiveKind> objective;

  // Whether each row gives two examples: its chosen answer, and then its rejected one.
  bool has_preferences() const { return objective == ObjectiveKind::kDpo; }
  // Whether the rows are only prompts, which the model answers by itself.
  bool has_prompts() const { return objective == ObjectiveKind::kGrpo; }
  bool operator==(const ExampleRules&) const = default;
};

inline constexpr const char* kDefaultSplit = "969,30,1";

// The data flags. A list of paths may be weighted: "0.7 A 0.3 B".
struct DataConfig {
  std::vector<std::string> paths;  // --data-path
  std::string split;               // Empty: kDefaultSplit.
  std::vector<std::string> train_paths, valid_paths, test_paths;
  // If given, the validation and test splits come from these in place of `paths`.
  std::vector<std::string> held_out_paths;
  bool mock = false;
  std::string json_key = "text";  // For JSON Lines given directly.
  std::string cache_folder;       // --data-cache-path
  Ordering ordering = Ordering::kMegatron;
  DocumentRules documents;
  std::optional<DocumentMarks> marks;  // For text given directly. If not given, the tokenizer's.
  std::optional<DataKind> kind;        // If not given, it is detected from the files.
  ExampleRules examples;
};

// Refuses flags that give the data in two ways, or not at all.
void check_data_flags(const DataConfig& config);

// The weights of --split.
std::array<double, 3> parse_split(const std::string& text);
// The split to load from a data set that these weights will divide: the first with a nonzero
// weight. So it is "train" whenever there is training, and never for evaluation alone.
std::string_view split_to_locate(const std::array<double, 3>& weights);

struct PathList {
  std::vector<std::string> paths;
  std::vector<double> weights;  // Empty, or one for each path.
};

// Scripts often quote a whole weighted list as one argument, which this splits into words.
std::vector<std::string> path_words(const std::vector<std::string>& given);

// "A B" or "0.7 A 0.3 B". A file whose name is a number is written ./NUMBER.
PathList parse_paths(const std::string& flag, const std::vector<std::string>& given);

// Fills in the end token if the rules need one, or refuses. Rotary positions are never reset, as in
// Megatron.
void settle_document_rules(DocumentRules& rules, const Tokenizer* tokenizer,
                           std::span<const int32_t> models_end_tokens, bool learned_positions);

// Whether a path is anything but token files, and so takes a tokenizer.
bool needs_tokenizer(const DataConfig& config);

struct DataContext {
  int64_t sequence_length = 0;
  int64_t vocab_size = 0;
  uint32_t seed = 0;
  const Tokenizer* tokenizer = nullptr;
  int threads = 1;
  // Corpus takes these from the flags.
  Ordering ordering = Ordering::kMegatron;
  DocumentRules documents;
};

enum class Split { kTrain, kValid, kTest };

inline constexpr const char* kSplitNames[] = {"training", "validation", "test"};
inline constexpr const char* kSplitFlags[] = {"--train-data-path", "--valid-data-path",
                                              "--test-data-path"};

// The values of the three kSplitFlags.
std::array<const std::vector<std::string>*, 3> per_split_paths(const DataConfig& config);
// The paths of --data-path and then of the other flags, without their weights.
std::vector<std::string> all_data_paths(const DataConfig& config);

class Blend;
struct BlendState;
class DataCache;

// The token files of a run, opened and checked once. Its data sets may outlive it.
class Corpus {
 public:
  // Without a `cache`, this process works alone, and keeps tokens only in --data-cache-path.
  Corpus(const DataConfig& config, const DataContext& context, DataCache* cache = nullptr);
  ~Corpus();

  // The samples in one pass over a split; 0 if the split has no data.
  int64_t samples_per_epoch(Split split) const;

  // At least `samples` samples in the chosen trainer's order, which depends on that number.
  std::unique_ptr<Dataset> shuffled(Split split, int64_t samples) const;
  // The same in two steps, between which a resumed run puts its own state. Mock data has none.
  BlendState first_state(Split split, int64_t samples) const;
  std::unique_ptr<Blend> blend(Split split, const BlendState& state, int64_t samples) const;
  // The path and the samples in an epoch of each source of that state.
  std::vector<std::pair<std::string, int64_t>> sources(Split split) const;

  // Every token of the split once, in the files' order and whatever their weights. Windows share
  // one token, and the last is padded with weight 0.
  std::unique_ptr<Dataset> in_order(Split split) const;

  std::string describe(Split split) const;  // "1,234 tokens in 56 sequences", for the log.
  std::string digest(Split split) const;    // Of the files that it draws on, in their order.

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace megalith
