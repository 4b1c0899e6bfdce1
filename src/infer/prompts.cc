#include "infer/prompts.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/run_folder.h"
#include "data/example_fields.h"
#include "formats/json.h"
#include "formats/rows.h"
#include "formats/text_stream.h"
#include "infer/speller.h"
#include "text/utf8.h"

namespace megalith {
namespace {

// With every line ended by a line feed alone.
std::string read_text(const fs::path& path) {
  std::string raw, text;
  for (TextStream stream(path); stream.read(raw);) continue;
  for (size_t i = 0; i < raw.size(); ++i) {
    if (raw[i] != '\r' || raw[i + 1] != '\n') text += raw[i] == '\r' ? '\n' : raw[i];
  }
  return text;
}

bool is_blank(std::string_view line) { return line.find_first_not_of(" \t") == line.npos; }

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

Prompt Prompter::ask(std::vector<Message> messages, std::string name) {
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
  try {
    return {.name = name, .ids = format_->prompt(messages), .asks = true};
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  }
}

Prompt Prompter::from_text(const std::string& text, std::string name) {
  if (flags_.chats()) return ask({{"user", text}}, std::move(name));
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

std::vector<Prompt> Prompter::from_table() {
  RowReader reader(flags_.file, [&](const Values& names) { return has_prompt(names, flags_.key); });
  std::vector<Prompt> prompts;
  for (RawRow row; reader.read(row);) {
    prompts.push_back(
        from_row(row.parse(), fmt::format("the prompt on line {} of {}", row.line, flags_.file)));
  }
  if (prompts.empty()) refuse("{} holds no prompt; write them under a header", flags_.file);
  return prompts;
}

std::vector<Prompt> Prompter::from_file() {
  const std::string& path = flags_.file;
  if (is_table_name(path)) return from_table();
  const std::string text = read_text(path);
  const std::vector<std::string> lines = split(text, '\n');
  const auto first = std::ranges::find_if_not(lines, is_blank);
  if (first == lines.end()) refuse("{} holds no prompt; write one on each line", path);
  const char opening = (*first)[first->find_first_not_of(" \t")];
  const bool named_json = fs::path(path).filename().string().find(".json") != std::string::npos;

  std::vector<Prompt> prompts;
  if (opening == '[' && (named_json || Json::accept(text))) {
    for (const Json& row : parse_json(text, path)) {
      prompts.push_back(from_row(row, fmt::format("prompt {} of {}", prompts.size() + 1, path)));
    }
    if (prompts.empty()) refuse("{} holds no prompt; add one to its list", path);
    return prompts;
  }
  const bool is_json = named_json || trimmed(*first).starts_with("{\"");
  if (!is_json && !flags_.key.empty()) {
    refuse("--prompt-key names a field, and {} is not JSON; leave the flag out", path);
  }
  for (size_t i = 0; i < lines.size(); ++i) {
    if (is_blank(lines[i])) continue;
    const std::string name = fmt::format("the prompt on line {} of {}", i + 1, path);
    if (valid_prefix(lines[i]) < lines[i].size()) refuse("{} is not UTF-8; save it as UTF-8", name);
    prompts.push_back(is_json ? from_row(parse_json(lines[i], name), name)
                              : from_text(lines[i], name));
  }
  return prompts;
}

std::vector<Prompt> Prompter::read() {
  std::vector<Prompt> prompts;
  if (!flags_.file.empty()) prompts = from_file();
  if (flags_.text) prompts = {from_text(*flags_.text, "the prompt")};
  if (!flags_.whole_file.empty()) {
    prompts = {from_text(read_text(flags_.whole_file), "the prompt in " + flags_.whole_file)};
  }
  if (!flags_.tokens.empty()) {
    const std::string text = spell(tokenizer(), flags_.tokens);
    prompts = {{"the prompt", flags_.tokens, text.substr(0, whole_characters(text))}};
  }
  for (const Prompt& prompt : prompts) check(prompt);
  return prompts;
}

}  // namespace megalith
