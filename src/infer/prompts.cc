#include "infer/prompts.h"

#include <nlohmann/json.hpp>
#include <sstream>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/run_folder.h"
#include "data/example_fields.h"
#include "formats/json.h"
#include "formats/rows.h"
#include "formats/whole_file.h"
#include "infer/speller.h"

namespace megalith {
namespace {

// All the prompts are held at once, and each is encoded before its length in tokens is known.
constexpr int64_t kLargestFile = 256 << 20, kLongestPrompt = 16 << 20, kMostPrompts = 1'000'000;

void check_length(size_t bytes, const std::string& name) {
  if (bytes > kLongestPrompt)
    refuse("{} is longer than {}; shorten it", name, human_bytes(kLongestPrompt));
}

}  // namespace

Prompter::Prompter(const PromptFlags& flags, const TokenizerConfig& tokenizer,
                   const Checkpoint& checkpoint)
    : flags_(flags),
      checkpoint_(checkpoint),
      tokenizer_(open_tokenizer(tokenizer, checkpoint.tokenizer_nearby())) {
  if (tokenizer_) info("tokenizer: {}", tokenizer_->describe());
}

const Tokenizer& Prompter::required_tokenizer() const {
  if (!tokenizer_) {
    refuse("{} has no tokenizer; name one with --tokenizer-model, or use --prompt-tokens",
           checkpoint_.folder().string());
  }
  return *tokenizer_;
}

std::vector<int32_t> Prompter::end_tokens(const Prompt& prompt) const {
  std::vector<int32_t> ends = checkpoint_.config().end_tokens;
  if (const auto end = tokenizer_ ? tokenizer_->end_of_document() : std::nullopt)
    ends.push_back(*end);
  if (prompt.asks && format_)
    ends.insert(ends.end(), format_->stop_ids().begin(), format_->stop_ids().end());
  return ends;
}

void Prompter::check(const Prompt& prompt) const {
  const ModelSpec& spec = checkpoint_.config().spec;
  if (prompt.ids.empty()) refuse("{} is empty; give --prompt some text", prompt.name);
  if (const int32_t id = std::ranges::max(prompt.ids); id >= spec.vocab) {
    refuse("{} has the id {}, past the model's vocabulary of {}; use the model's own tokenizer",
           prompt.name, id, spec.vocab);
  }
  if (std::ssize(prompt.ids) > spec.max_positions) {
    refuse("{} has {} tokens and the model's context is {}; shorten it", prompt.name,
           prompt.ids.size(), spec.max_positions);
  }
}

Prompt Prompter::ask(std::vector<ChatMessage> messages, std::string name) {
  if (!format_) {
    format_ = ChatFormat::open(required_tokenizer(), flags_.chat_template);
    if (!format_) {
      refuse(
          "{} has no chat format; leave --chat out, or name the one that it was tuned with: "
          "--chat-template chatml, llama2, llama3, mistral or a Jinja file",
          checkpoint_.folder().string());
    }
    info("format: {}", format_->describe());
  }
  if (flags_.system && (messages.empty() || messages[0].role != "system")) {
    messages.insert(messages.begin(), {"system", *flags_.system});
  }
  size_t bytes = 0;
  for (const ChatMessage& message : messages) bytes += message.content.size();
  check_length(bytes, name);
  try {
    return {.name = name, .ids = format_->prompt(messages), .asks = true};
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  }
}

Prompt Prompter::from_text(const std::string& text, std::string name) {
  if (flags_.chats()) return ask({{"user", text}}, std::move(name));
  check_length(text.size(), name);
  Prompt prompt{std::move(name), required_tokenizer().encode_prompt(text), text};
  // An empty prompt asks for the start of a document, which is what follows an end.
  if (const auto end = tokenizer_->end_of_document(); prompt.ids.empty() && end) {
    prompt.ids.push_back(*end);
  }
  return prompt;
}

Prompt Prompter::from_row(const Json& row, const std::string& name) {
  if (row.is_string()) return from_text(row, name);
  WrittenExample asked;
  try {
    asked = read_prompt(row, flags_.key, flags_.chats());
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  }
  if (asked.form != Form::kText) return ask(std::move(asked.messages), name);
  return from_text(asked.text, name);
}

void Prompter::add(Prompt prompt, std::vector<Prompt>& prompts) const {
  if (prompts.size() == kMostPrompts)
    refuse("{} holds more than {} prompts; split it", flags_.file, human_count(kMostPrompts));
  check(prompts.emplace_back(std::move(prompt)));
}

void Prompter::read_table(std::vector<Prompt>& prompts) {
  RowReader reader(flags_.file, [&](const Values& names) { return has_prompt(names, flags_.key); });
  int64_t bytes = 0;
  for (RawRow row; reader.read(row);) {
    if ((bytes += std::ssize(row.json)) > kLargestFile)
      refuse("{} holds more than {}; split it", flags_.file, human_bytes(kLargestFile));
    add(from_row(row.parse(), fmt::format("the prompt on line {} of {}", row.line, flags_.file)),
        prompts);
  }
  if (prompts.empty()) refuse("{} holds no prompt; write them under a header", flags_.file);
}

void Prompter::read_list(std::vector<Prompt>& prompts) {
  const std::string& path = flags_.file;
  std::string text = read_whole_text(path, kLargestFile);
  const std::string_view start = trimmed(text);
  if (start.empty()) refuse("{} holds no prompt; write one on each line", path);
  const bool named_json = contains(fs::path(path).filename().native(), ".json");

  if (start[0] == '[' && (named_json || Json::accept(text))) {
    for (const Json& row : parse_json(text, path))
      add(from_row(row, fmt::format("prompt {} of {}", prompts.size() + 1, path)), prompts);
    if (prompts.empty()) refuse("{} holds no prompt; add one to its list", path);
    return;
  }
  const bool is_json = named_json || start.starts_with("{\"");
  if (!is_json && !flags_.key.empty()) {
    refuse("--prompt-key names a field, and {} is not JSON; leave the flag out", path);
  }
  std::istringstream lines(std::move(text));
  std::string line;
  for (int64_t number = 1; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t") == line.npos) continue;
    const std::string name = fmt::format("the prompt on line {} of {}", number, path);
    add(is_json ? from_row(parse_json(line, name), name) : from_text(line, name), prompts);
  }
}

std::vector<Prompt> Prompter::read() {
  std::vector<Prompt> prompts;
  if (!flags_.file.empty()) is_table_name(flags_.file) ? read_table(prompts) : read_list(prompts);
  if (flags_.text) add(from_text(*flags_.text, "the prompt"), prompts);
  if (const std::string& path = flags_.whole_file; !path.empty())
    add(from_text(read_whole_text(path, kLongestPrompt), "the prompt in " + path), prompts);
  if (!flags_.tokens.empty()) {
    const std::string text = spell(tokenizer(), flags_.tokens);
    add({"the prompt", flags_.tokens, text.substr(0, whole_characters(text))}, prompts);
  }
  return prompts;
}

}  // namespace megalith
