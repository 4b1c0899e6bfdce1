// Reads prompts from flags and files, and encodes them as token ids.
#pragma once

#include "chat/format.h"
#include "checkpoint/load.h"
#include "tokenizer/verbatim.h"

namespace megalith {

class RowReader;

struct PromptFlags {
  std::optional<std::string> text;
  std::vector<int32_t> tokens;
  std::string file, key;
  std::string whole_file;
  bool chat = false;
  std::optional<std::string> system;
  std::string chat_template, template_variables;
  std::vector<std::string> ignored_fields;

  bool chats() const {
    return chat || system || !chat_template.empty() || !template_variables.empty();
  }
  int given() const {
    return text.has_value() + !tokens.empty() + !file.empty() + !whole_file.empty();
  }
};

struct Prompt {
  std::string name;  // For messages: "the prompt", "the prompt on line 3 of FILE".
  std::vector<int32_t> ids;
  std::string echo;   // What is shown before its continuation.
  bool asks = false;  // It ends with the header of an assistant's turn.
  std::string row;    // The JSON object that it came from, if any.
};

// Tokenizes prompts, applying the chat template where one is called for.
class PromptEncoder {
 public:
  // The tokenizer is the one that the flags name, else the model's own.
  PromptEncoder(const PromptFlags& flags, const TokenizerConfig& tokenizer,
                const Checkpoint& checkpoint);

  const Tokenizer* tokenizer() const { return tokenizer_.get(); }
  std::vector<int32_t> end_tokens(const Prompt& prompt) const;

  // Returns the prompts that the flags give, each checked against the model.
  std::vector<Prompt> read();
  // Encodes a chat, with --system in front. The result may be longer than the context.
  Prompt ask(Chat chat, std::string name);
  void check(const Prompt& prompt) const;

 private:
  const Tokenizer& required_tokenizer() const;
  Prompt from_text(const std::string& text, std::string name);
  Prompt from_row(const jinja::Value& row, const std::string& name);
  void add(Prompt prompt, std::vector<Prompt>& prompts) const;
  void count_bytes(size_t bytes);
  void read_table(RowReader& file, const std::string& path, std::vector<Prompt>& prompts);
  // Lines of text or of JSON, or a JSON list.
  void read_list(RowReader& file, const std::string& path, std::vector<Prompt>& prompts);

  const PromptFlags& flags_;
  const Checkpoint& checkpoint_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::optional<ChatFormat> format_;
  std::optional<VerbatimEncoder> verbatim_;
  int64_t bytes_read_ = 0;  // Of all the files of --prompt-file.
};

}  // namespace megalith
