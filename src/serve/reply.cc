#include "serve/reply.h"

#include <ctime>
#include <random>

#include "base/strings.h"
#include "tokenizer/utf8.h"

namespace megalith {
namespace {

// Clang 14 cannot compile libstdc++'s std::views::take.
template <typename T>
std::span<const T> first_of(const std::vector<T>& all, int64_t most) {
  return std::span(all).first(std::min(std::ssize(all), most));
}

std::string random_id(size_t length) {
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  std::random_device random;
  std::string id(length, ' ');
  for (char& letter : id) letter = kLetters[random() % kLetters.size()];
  return id;
}

// OpenAI's name for a token. One that is only part of a character is spelt in hexadecimal.
std::string token_name(const std::string& bytes) {
  if (valid_prefix(bytes) == bytes.size()) return bytes;
  std::string name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", uint8_t(byte));
  return name;
}

}  // namespace

ReplyWriter::ReplyWriter(const ApiRequest& request, const ServedModel& model)
    : request_(request),
      model_(model),
      id_((request.is_chat ? "chatcmpl-" : "cmpl-") + random_id(24)),
      created_(std::time(nullptr)),
      choices_(request.choices(), {request.call_parser}) {
  model.tokenizer.encode("a", letter_);
}

// Some tokenizers drop the space that starts a text, so the token is decoded after a word.
std::string ReplyWriter::bytes_of(int32_t id) const {
  std::vector<int32_t> ids = letter_;
  ids.push_back(id);
  const std::string text = model_.tokenizer.decode(ids);
  return text.substr(std::min(text.size(), model_.tokenizer.decode(letter_).size()));
}

int64_t ReplyWriter::prompt_tokens() const {
  int64_t tokens = 0;
  for (const std::vector<int32_t>& prompt : request_.prompts) tokens += std::ssize(prompt);
  return tokens;
}

Json ReplyWriter::usage() const {
  return {{"prompt_tokens", prompt_tokens()},
          {"completion_tokens", completion_tokens_},
          {"total_tokens", prompt_tokens() + completion_tokens_}};
}

Json ReplyWriter::envelope(Json choices) const {
  return {{"id", id_},
          {"object", !request_.is_chat ? "text_completion"
                     : request_.stream ? "chat.completion.chunk"
                                       : "chat.completion"},
          {"created", created_},
          {"model", model_.name},
          {"choices", std::move(choices)}};
}

// Harnesses count on an entry for every token of an echoed prompt, and for a final end token.
Json ReplyWriter::completion_log_probs(int64_t index, const ChoiceUpdate& update) {
  Choice& choice = choices_[index];
  std::vector<int32_t> ids;
  if (request_.echo && !choice.has_started) ids = request_.prompt_of(index);
  ids.insert(ids.end(), update.ids.begin(), update.ids.end());
  Json names = Json::array(), values = names, tops = names, offsets = names;
  for (int64_t nth = std::ssize(update.log_probs) - std::ssize(ids); const int32_t id : ids) {
    const std::string bytes = bytes_of(id);
    names.push_back(token_name(bytes));
    offsets.push_back(choice.characters);
    choice.characters += count_characters(bytes);
    Json &value = values.emplace_back(), &top = tops.emplace_back();
    if (nth++ < 0) continue;  // Nothing predicts the first token.
    const LogProbs& found = update.log_probs[nth - 1];
    value = found.value;
    for (const auto& [other, log_prob] : first_of(found.top, request_.top_logprobs.value()))
      top.emplace(token_name(bytes_of(other)), log_prob);
    top.emplace(token_name(bytes), found.value);
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(values)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

Json ReplyWriter::chat_log_probs(const ChoiceUpdate& update) const {
  const auto entry = [&](int32_t id, float log_prob) {
    const std::string bytes = bytes_of(id);
    return Json{{"token", token_name(bytes)},
                {"logprob", log_prob},
                {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  Json content = Json::array();
  for (size_t i = 0; i + (update.finish == ChoiceUpdate::kEndToken) < update.ids.size(); ++i) {
    const LogProbs& found = update.log_probs[i];
    Json& top = content.emplace_back(entry(update.ids[i], found.value))["top_logprobs"] =
        Json::array();
    for (const auto& [id, log_prob] : first_of(found.top, request_.top_logprobs.value()))
      top.push_back(entry(id, log_prob));
  }
  return {{"content", std::move(content)}};
}

// Calls are sent whole, when the answer has ended.
Json ReplyWriter::message_of(Choice& choice, const ChoiceUpdate& update) const {
  constexpr size_t kCallIdLength = 9;  // Mistral's templates take no other.
  Json message = {{"content", update.text}};
  if (!choice.has_started) message["role"] = "assistant";
  if (!choice.call_parser) return message;
  std::string content =
      choice.call_parser->add((choice.has_started ? "" : request_.forced_start) + update.text);
  if (update.finish != ChoiceUpdate::kNotYet) {
    auto [rest, calls] = choice.call_parser->finish();
    content += rest;
    if (!request_.allows_parallel_calls && calls.size() > 1) calls.resize(1);
    for (size_t i = 0; i < calls.size(); ++i) {
      Json& call = message["tool_calls"][i] = {
          {"id", random_id(kCallIdLength)},
          {"type", "function"},
          {"function", {{"name", calls[i].name}, {"arguments", calls[i].arguments}}}};
      if (request_.stream) call["index"] = i;
    }
  }
  message["content"] = content.empty() && message.contains("tool_calls") ? Json() : Json(content);
  return message;
}

Json ReplyWriter::choice_of(int64_t index, const ChoiceUpdate& update) {
  Choice& choice = choices_[index];
  Json json = {{"index", index}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
  if (update.finish != ChoiceUpdate::kNotYet) {
    json["finish_reason"] = update.finish == ChoiceUpdate::kLength ? "length" : "stop";
    ++finished_;
  }
  if (request_.is_chat) {
    Json& message = json[request_.stream ? "delta" : "message"] = message_of(choice, update);
    if (message.contains("tool_calls") && update.finish != ChoiceUpdate::kLength)
      json["finish_reason"] = "tool_calls";
  } else {
    std::string echo;
    if (request_.echo && !choice.has_started) {
      // The text that was sent lacks the marks that the tokenizer put before it.
      std::span<const int32_t> ids = request_.prompt_of(index);
      const std::vector<int32_t>& marks = model_.tokenizer.prompt_marks().before;
      ids = ids.subspan(std::ranges::mismatch(ids, marks).in1 - ids.begin());
      echo = model_.tokenizer.decode(ids);
      echo.resize(whole_characters(echo));
    }
    json["text"] = echo + update.text;
  }
  if (request_.top_logprobs)
    json["logprobs"] =
        request_.is_chat ? chat_log_probs(update) : completion_log_probs(index, update);
  completion_tokens_ += std::ssize(update.ids);
  choice.has_started = true;
  return json;
}

Json ReplyWriter::whole(std::span<const ChoiceUpdate> updates) {
  Json choices = Json::array();
  for (int64_t index = 0; index < std::ssize(updates); ++index)
    choices.push_back(choice_of(index, updates[index]));
  Json reply = envelope(std::move(choices));
  reply["usage"] = usage();
  return reply;
}

std::vector<Json> ReplyWriter::chunks(std::span<const ChoiceUpdate> updates) {
  std::vector<Json> chunks;
  for (int64_t index = 0; index < std::ssize(updates); ++index) {
    if (!updates[index].ids.empty() || updates[index].finish != ChoiceUpdate::kNotYet)
      chunks.push_back(envelope(Json::array({choice_of(index, updates[index])})));
  }
  if (is_finished() && request_.streams_usage)
    chunks.emplace_back(envelope(Json::array()))["usage"] = usage();
  return chunks;
}

Json error_json(const ApiError& error) {
  return {{"error",
           {{"message", error.message},
            {"type", error.status >= 500 ? "server_error" : "invalid_request_error"},
            {"param", nullptr},
            {"code", error.code.empty() ? Json() : Json(error.code)}}}};
}

}  // namespace megalith
