#include "infer/prompts.h"

#include <nlohmann/json.hpp>
#include <sstream>

#include "base/log.h"
#include "base/strings.h"
#include "chat/jinja/json.h"
#include "checkpoint/native/run_folder.h"
#include "data/data_files.h"
#include "data/examples/forms/row_forms.h"
#include "formats/rows/rows.h"
#include "infer/incremental_detokenizer.h"
#include "io/json.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

// All the prompts are held at once, and each is encoded before its length in tokens is known.
constexpr int64_t kLargestFile = 256 << 20, kLongestPrompt = 16 << 20, kMaxPrompts = 1'000'000;

void check_length(size_t bytes, const std::string& name) {
  if (bytes > kLongestPrompt)
    refuse("{} is longer than {}; shorten it", name, human_bytes(kLongestPrompt));
}

// Whether the row has a cell for a prompt, and every such cell is blank.
bool lacks_prompt(const std::string& row, const std::string& key) {
  const Json cells = Json::parse(row, nullptr, /*allow_exceptions=*/false);
  Values all, filled;
  for (const auto& cell : cells.items()) {
    all.push_back(cell.key());
    if (!cell.value().is_string() || !trimmed(cell.value().get_ref<const std::string&>()).empty())
      filled.push_back(cell.key());
  }
  return has_prompt(all, key) && !has_prompt(filled, key);
}

}  // namespace

PromptEncoder::PromptEncoder(const PromptFlags& flags, const TokenizerConfig& tokenizer,
                             const Checkpoint& checkpoint)
    : flags_(flags),
      checkpoint_(checkpoint),
      tokenizer_(open_tokenizer(tokenizer, checkpoint.tokenizer_nearby())) {
  if (tokenizer_) info("tokenizer: {}", tokenizer_->describe());
}

const Tokenizer& PromptEncoder::required_tokenizer() const {
  if (!tokenizer_) {
    refuse("{} has no tokenizer; name one with --tokenizer-model, or use --prompt-tokens",
           checkpoint_.folder().string());
  }
  return *tokenizer_;
}

std::vector<int32_t> PromptEncoder::end_tokens(const Prompt& prompt) const {
  std::vector<int32_t> ends = checkpoint_.config().end_tokens;
  if (const auto end = tokenizer_ ? tokenizer_->end_of_document() : std::nullopt)
    ends.push_back(*end);
  if (prompt.asks && format_)
    ends.insert(ends.end(), format_->stop_ids().begin(), format_->stop_ids().end());
  return ends;
}

void PromptEncoder::check(const Prompt& prompt) const {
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

Prompt PromptEncoder::ask(Chat chat, std::string name) {
  std::vector<ChatMessage>& messages = chat.messages;
  if (!format_) {
    format_ = ChatFormat::open(required_tokenizer(), flags_.chat_template,
                               {.variables = parse_template_variables(flags_.template_variables),
                                .end_tokens = checkpoint_.config().end_tokens});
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
  if (messages.size() == 1 && chat.variables.keys.empty() &&
      format_->is_rendered(messages[0].content, "")) {
    const VerbatimEncoder as_it_stands(format_->tokenizer());
    return {.name = name, .ids = as_it_stands.encode_prompt(messages[0].content), .asks = true};
  }
  try {
    return {.name = name, .ids = format_->prompt(chat), .asks = true};
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  }
}

Prompt PromptEncoder::from_text(const std::string& text, std::string name) {
  if (flags_.chats()) return ask({{ChatMessage{"user", text}}}, std::move(name));
  check_length(text.size(), name);
  if (!verbatim_) verbatim_.emplace(required_tokenizer());
  Prompt prompt{std::move(name), verbatim_->encode_prompt(text), text};
  // An empty prompt asks for a new document, so it becomes the end-of-document token.
  if (const auto end = tokenizer_->end_of_document(); prompt.ids.empty() && end) {
    prompt.ids.push_back(*end);
  }
  return prompt;
}

Prompt PromptEncoder::from_row(const jinja::Value& row, const std::string& name) {
  if (row.as_text()) return from_text(row.text().bytes, name);
  if (!row.as_dict()) refuse("{} is neither a string nor a JSON object; mend it", name);
  WrittenExample asked;
  try {
    Fields fields(row, flags_.ignored_fields);
    asked = read_prompt(fields, flags_.key, flags_.chats());
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  }
  Prompt prompt =
      asked.form == Form::kText ? from_text(asked.text, name) : ask(std::move(asked.chat), name);
  prompt.row = jinja::to_json(row, {.comma = ",", .colon = ":"}).bytes;
  return prompt;
}

void PromptEncoder::add(Prompt prompt, std::vector<Prompt>& prompts) const {
  if (prompts.size() == kMaxPrompts)
    refuse("{} holds more than {} prompts; split it", flags_.file, human_count(kMaxPrompts));
  check(prompts.emplace_back(std::move(prompt)));
}

void PromptEncoder::count_bytes(size_t bytes) {
  if ((bytes_read_ += int64_t(bytes)) > kLargestFile)
    refuse("{} holds more than {}; split it", flags_.file, human_bytes(kLargestFile));
}

void PromptEncoder::read_table(RowReader& file, const std::string& path,
                               std::vector<Prompt>& prompts) {
  const size_t before = prompts.size();
  for (RawRow row; file.read(row);) {
    count_bytes(row.json.size());
    const std::string name = fmt::format("the prompt on {} of {}", file.place(row.line), path);
    std::string storage;
    const jinja::Value parsed = jinja::from_json(row.strict_json(storage), name);
    if (lacks_prompt(row.json, flags_.key))
      refuse("{} is empty; fill it in, or remove the row if it holds totals or units", name);
    add(from_row(parsed, name), prompts);
  }
  if (prompts.size() == before) refuse("{} holds no prompt; write them under a header", path);
}

void PromptEncoder::read_list(RowReader& file, const std::string& path,
                              std::vector<Prompt>& prompts) {
  std::string text;
  for (size_t size = 0; file.read_text(text); size = text.size()) count_bytes(text.size() - size);
  const std::string_view start = trimmed(text);
  if (start.empty()) refuse("{} holds no prompt; write one on each line", path);
  const bool named_json = contains(fs::path(path).filename().native(), ".json");

  if (start[0] == '[' && (named_json || Json::accept(text))) {
    int64_t number = 0;
    const jinja::Value list = jinja::from_json(text, path);
    for (const jinja::Value& row : list.as_list()->values)
      add(from_row(row, fmt::format("prompt {} of {}", ++number, path)), prompts);
    if (number == 0) refuse("{} holds no prompt; add one to its list", path);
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
    add(is_json ? from_row(jinja::from_json(line, name), name) : from_text(line, name), prompts);
  }
}

std::vector<Prompt> PromptEncoder::read() {
  std::vector<Prompt> prompts;
  if (!flags_.file.empty()) {
    for (const fs::path& path : locate_data(flags_.file, "test")) {
      RowReader file(path, [&](const Values& names) { return has_prompt(names, flags_.key); });
      file.is_columnar() || file.is_table() ? read_table(file, on_one_line(path), prompts)
                                            : read_list(file, on_one_line(path), prompts);
    }
  }
  if (flags_.text) add(from_text(*flags_.text, "the prompt"), prompts);
  if (const std::string& path = flags_.whole_file; !path.empty())
    add(from_text(read_text(path, kLongestPrompt), "the prompt in " + path), prompts);
  if (!flags_.tokens.empty()) {
    const std::string text = detokenize(tokenizer(), flags_.tokens);
    add({"the prompt", flags_.tokens, text.substr(0, whole_characters(text))}, prompts);
  }
  return prompts;
}

}  // namespace megalith
