#include "data/prompt_set.h"

#include <numeric>

#include "base/log.h"
#include "base/philox.h"
#include "base/progress.h"
#include "base/strings.h"
#include "data/data_files.h"
#include "data/examples/splits.h"
#include "io/digest.h"

namespace megalith {
namespace {

// Every rank holds all the rows.
constexpr int64_t kMostPrompts = 2'000'000, kMostPromptBytes = int64_t{4} << 30;

class PromptReader {
 public:
  PromptReader(const DataConfig& config, const ExampleEncoder& encoder, int64_t vocab_size,
               const std::function<void(std::string_view)>& check_answer)
      : rules_(config.examples),
        key_(rules_.prompt_key.empty() ? rules_.messages_key : rules_.prompt_key),
        encoder_(encoder),
        vocab_size_(vocab_size),
        check_answer_(check_answer) {}

  void add(const std::string& flag, const std::vector<std::string>& words,
           const std::array<double, 3>& shares) {
    const PathList list = parse_paths(flag, words);
    if (list.weights.size() > 1)
      refuse("GRPO takes each prompt once in an epoch; leave the weights out of {}", flag);
    for (const std::string& path : list.paths) {
      std::vector<PromptRow> rows;
      for (const fs::path& file : locate_data(path, split_to_locate(shares))) read_file(file, rows);
      if (rows.empty()) refuse("{} holds no prompt; write one row for each", path);
      const std::vector<uint8_t> split_of =
          assign_splits(std::ssize(rows), shares, rules_.holdout.value_or(Holdout::kSpread));
      for (size_t i = 0; i < rows.size(); ++i)
        splits.rows[split_of[i]].push_back(std::move(rows[i]));
    }
  }

  PromptSplits splits;

 private:
  void read_file(const fs::path& path, std::vector<PromptRow>& rows) {
    RowReader file(path,
                   [&](const std::vector<std::string>& names) { return has_prompt(names, key_); });
    if (!file.is_table() && !file.is_json())
      refuse(
          "{} is not rows with named fields; write each prompt as a line like {{\"prompt\": "
          "\"...\"}}",
          path.string());
    Progress progress("reading prompts", 0);
    for (RawRow raw; file.read(raw); progress.update(++count_)) {
      if (count_ == kMostPrompts || (bytes_ += std::ssize(raw.json)) > kMostPromptBytes) {
        refuse("with {} there are more than the {} prompts or {} that GRPO may have; use fewer",
               path.string(), human_count(kMostPrompts), human_bytes(kMostPromptBytes));
      }
      const std::string place = fmt::format("{}, {}", on_one_line(path), file.place(raw.line));
      try {
        rows.emplace_back(read_row(raw)).place = place;
      } catch (const Error& error) {
        refuse("{}: {}", place, error.what());
      }
    }
  }

  PromptRow read_row(const RawRow& raw) {
    Fields fields = Fields::of_row(raw, rules_.ignored_fields);
    const WrittenExample asked = read_prompt(fields, key_, encoder_.chat().has_value());
    const bool is_chat = asked.form == Form::kChat;
    const auto is_blank = [](const ChatMessage& message) {
      return message.role == "system" || trimmed(message.content).empty();
    };
    if (is_chat ? std::ranges::all_of(asked.chat.messages, is_blank) : trimmed(asked.text).empty())
      refuse("the prompt is empty; fill it in, or remove the row");
    if (!asked.answer.empty() && fields.is_taken("prompt"))
      refuse(
          "the prompt ends with an assistant's message, and a completion cannot continue one; "
          "remove that message");
    splits.has_chats |= is_chat;
    if (splits.sample_prompt.empty())
      splits.sample_prompt = is_chat ? encoder_.prompt_of(asked) : asked.text;

    PromptRow row{encoder_.encode_prompt(asked), answer_in(fields).value_or(asked.answer),
                  raw.on_one_line()};
    if (row.ids.empty() || std::ranges::max(row.ids) >= vocab_size_)
      refuse(
          "the prompt has no ids, or one past the model's vocabulary of {}; use the model's own "
          "tokenizer",
          vocab_size_);
    check_answer_(row.answer);
    return row;
  }

  // A short answer comes before a worked solution. A list or an object is only for a program.
  std::optional<std::string> answer_in(const Fields& fields) const {
    static const std::vector<std::string> kUsual = words_of(
        "answer ground_truth reward_model.ground_truth solution target completion output response");
    const std::string& named = rules_.completion_key;
    for (const std::string& key : named.empty() ? kUsual : std::vector{named}) {
      if (const std::optional<jinja::Value> value = value_at(fields, key))
        return value->as_collection() ? "" : text_in(key, *value);
    }
    if (named.empty()) return std::nullopt;
    refuse("there is no value for --completion-key {} among [{:.300}]; mend the flag or the row",
           shell_quoted(named), join(fields.names(), ", "));
  }

  // "a.b" is the field b of the object a, unless a field has that very name.
  static std::optional<jinja::Value> value_at(const Fields& fields, const std::string& key) {
    if (fields.has_value(key)) return fields.peek(key);
    const size_t dot = key.find('.');
    const jinja::Value outer =
        dot == key.npos ? jinja::Value() : decoded_cell(fields.peek(key.substr(0, dot)));
    return outer.as_dict() ? value_at(Fields(outer, {}), key.substr(dot + 1)) : std::nullopt;
  }

  const ExampleRules& rules_;
  std::string key_;
  const ExampleEncoder& encoder_;
  int64_t vocab_size_;
  const std::function<void(std::string_view)>& check_answer_;
  int64_t count_ = 0, bytes_ = 0;
};

}  // namespace

PromptSplits read_prompts(const DataConfig& config, const ExampleEncoder& encoder,
                          int64_t vocab_size,
                          const std::function<void(std::string_view)>& check_answer) {
  check_data_flags(config);
  if (config.mock) refuse("--mock-data makes no prompts; name some with --data-path");
  encoder.require_format();
  PromptReader reader(config, encoder, vocab_size, check_answer);
  if (!config.paths.empty()) reader.add("--data-path", config.paths, parse_split(config.split));
  for (size_t k = 0; k < 3; ++k) {
    std::array<double, 3> whole{};
    whole[k] = 1;
    reader.add(kSplitFlags[k], *per_split_paths(config)[k], whole);
  }
  return std::move(reader.splits);
}

PromptSet::PromptSet(std::vector<PromptRow> rows, int64_t group, std::optional<uint32_t> seed)
    : rows_(std::move(rows)), group_(group), seed_(seed), order_(rows_.size()) {}

const PromptRow& PromptSet::row_of(int64_t sample) const {
  if (const int64_t epoch = sample / samples_per_epoch(); std::exchange(epoch_, epoch) != epoch) {
    std::iota(order_.begin(), order_.end(), 0);
    if (seed_) megalith::shuffle(order_, {*seed_, uint32_t(epoch)}, 0);
  }
  return rows_[order_[sample % samples_per_epoch() / group_]];
}

void PromptSet::read(int64_t index, const Sample& sample) const {
  const std::vector<int32_t>& ids = row_of(index).ids;
  for (size_t t = 0; t < sample.tokens.size(); ++t) {
    sample.tokens[t] = ids[std::min(t, ids.size() - 1)];
    sample.labels[t] = ids[std::min(t + 1, ids.size() - 1)];
    sample.positions[t] = int32_t(t);
    sample.first_key[t] = 0;
    sample.weights[t] = t < ids.size() ? 1 : 0;
  }
}

std::string PromptSet::describe() const {
  int64_t tokens = 0;
  for (const PromptRow& row : rows_) tokens += std::ssize(row.ids);
  return fmt::format("{} of {} tokens", count_of(std::ssize(rows_), "prompt"), human_count(tokens));
}

std::string PromptSet::digest() const {
  Hasher hasher;
  for (const PromptRow& row : rows_) {
    hasher.add(fmt::format("{} {} {}", row.ids.size(), row.answer.size(), row.answer));
    hasher.add(as_chars(std::span(row.ids)));
  }
  return hasher.digest().xxh3;
}

}  // namespace megalith
