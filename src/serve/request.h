// Reads the requests of OpenAI's protocol. A field either takes effect or is refused by name.
#pragma once

#include "chat/tool_calls.h"
#include "io/json.h"
#include "model/cache/decoder.h"
#include "tokenizer/verbatim.h"

namespace megalith {

// What a client is told, with an HTTP status. A plain refusal becomes one with status 400.
struct ApiError {
  int status;
  std::string message, code;
};

// What requests need to know of the model. All the connections' threads share it.
struct ServedModel {
  std::string name;
  const Tokenizer& tokenizer;
  std::optional<ChatFormat> chat;
  std::string why_no_chat;
  int64_t vocab = 0, context = 0;
  std::vector<int32_t> end_tokens;
  Sampling sampling{.temperature = 1};  // The defaults.
  std::vector<std::string> stops;
  VerbatimEncoder verbatim{tokenizer};
};

struct ApiRequest {
  static constexpr int64_t kMostChoices = 256;

  bool is_chat = false;
  std::vector<std::vector<int32_t>> prompts;
  int64_t n = 1;  // The choices for each prompt.
  int64_t max_tokens = 0;
  Sampling sampling;
  uint64_t seed = 0;
  double presence_penalty = 0, frequency_penalty = 0;
  LogitBias bias;
  std::vector<std::string> stops;
  std::vector<int32_t> end_tokens;
  std::optional<int64_t> top_logprobs;  // Set if it wants log-probabilities.
  bool echo = false, stream = false, streams_usage = false;

  std::optional<ToolCallParser> call_parser;  // Set if the model may call tools.
  std::string forced_start;                   // Of the answer. It ends the prompt.
  bool allows_parallel_calls = true;

  int64_t choices() const { return std::ssize(prompts) * n; }
  const std::vector<int32_t>& prompt_of(int64_t choice) const { return prompts[choice / n]; }
};

ApiRequest read_completion_request(std::string_view body, const ServedModel& model);
ApiRequest read_chat_request(std::string_view body, const ServedModel& model);

// vLLM's endpoints, through which lm-eval needs no tokenizer of its own.
Json tokenize(std::string_view body, const ServedModel& model);
Json detokenize(std::string_view body, const ServedModel& model);
Json tokenizer_info(const ServedModel& model);

}  // namespace megalith
