// Writes the replies of OpenAI's protocol, whole or as the chunks of a stream.
#pragma once

#include <nlohmann/json.hpp>

#include "serve/scheduler.h"

namespace megalith {

class ReplyWriter {
 public:
  // Both must outlive it.
  ReplyWriter(const ApiRequest& request, const ServedModel& model);

  // These take one update for each choice.
  Json whole(std::span<const ChoiceUpdate> updates);
  std::vector<Json> chunks(std::span<const ChoiceUpdate> updates);

  bool is_finished() const { return finished_ == request_.choices(); }
  int64_t prompt_tokens() const;
  int64_t completion_tokens() const { return completion_tokens_; }

 private:
  struct Choice {
    std::optional<ToolCallParser> call_parser;
    bool has_started = false;
    int64_t characters = 0;  // In its tokens so far.
  };

  Json envelope(Json choices) const;
  Json usage() const;
  Json choice_of(int64_t index, const ChoiceUpdate& update);
  Json message_of(Choice& choice, const ChoiceUpdate& update) const;
  Json completion_log_probs(int64_t index, const ChoiceUpdate& update);
  Json chat_log_probs(const ChoiceUpdate& update) const;
  std::string bytes_of(int32_t id) const;

  const ApiRequest& request_;
  const ServedModel& model_;
  std::string id_;
  int64_t created_;
  std::vector<int32_t> letter_;  // The ids of a plain word.
  std::vector<Choice> choices_;
  int64_t finished_ = 0, completion_tokens_ = 0;
};

Json error_json(const ApiError& error);

}  // namespace megalith
