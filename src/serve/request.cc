#include "serve/request.h"

#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "base/strings.h"
#include "chat/jinja/json.h"
#include "config/flags/table.h"
#include "data/examples/forms/messages.h"

namespace megalith {
namespace {

const std::string kRequest = "the request";

// A request's JSON, which remembers the fields that were read.
class Body {
 public:
  Body(std::string_view text, const ServedModel& model)
      : json_(parse_json(text, kRequest)), fields_(json_, kRequest), model_(model) {
    // Another model's answers must never pass for those of the one that was asked for.
    if (const auto name = fields_.get(use("model"), model.name); name != model.name) {
      throw ApiError{
          404, fmt::format("there is no model \"{:.200}\" here; ask for \"{}\"", name, model.name),
          "model_not_found"};
    }
  }

  // Null if it is absent.
  const Json& take(const std::string& key) {
    static const Json kAbsent;
    return fields_.has(use(key)) ? fields_.at(key) : kAbsent;
  }
  bool flag(const std::string& key, bool fallback) { return fields_.get(use(key), fallback); }

  template <typename T>
  std::optional<T> number(const std::string& key, Range range) {
    const std::optional<T> value = fields_.find<T>(use(key));
    if (value && (double(*value) < range.least || double(*value) > range.most))
      refuse("\"{}\" is {}; give a number from {} to {}", key, *value, range.least, range.most);
    return value;
  }

  std::vector<int32_t> ids(const Json& list, std::string_view key) const {
    const auto is_id = [&](const Json& id) {
      return id.is_number_unsigned() && id.get<uint64_t>() < uint64_t(model_.vocab);
    };
    if (!list.is_array() || !std::ranges::all_of(list, is_id))
      refuse("\"{}\" is no list of token ids; give whole numbers below {}", key, model_.vocab);
    return list.get<std::vector<int32_t>>();
  }

  void refuse_the_rest() const {
    // Clients send these with their neutral values, or only for their own records.
    static const Json kNeutral = Json::parse(R"({
        "best_of": 1, "suffix": "", "min_p": 0, "response_format": {"type": "text"},
        "modalities": ["text"], "functions": [], "min_tokens": 0})");
    static const Values kIgnored = words_of(
        "user metadata store service_tier safety_identifier prompt_cache_key cache_prompt");
    for (const auto& [key, value] : json_.items()) {
      if (value.is_null() || used_.contains(key) || std::ranges::count(kIgnored, key) > 0 ||
          kNeutral.value(key, Json()) == value) {
        continue;
      }
      refuse("Megalith does not implement \"{:.60}\": {:.60}; leave it out", key, dump_json(value));
    }
  }

 private:
  const std::string& use(const std::string& key) { return *used_.insert(key).first; }

  Json json_;
  JsonObject fields_;
  const ServedModel& model_;
  std::set<std::string> used_;
};

Values read_stops(const Json& given) {
  constexpr size_t kMost = 64, kLongest = 1024;
  Values stops;
  for (const Json& stop : given.is_array() ? given : Json::array({given})) {
    if (!stop.is_string() || stop.get<std::string>().size() > kLongest || stops.size() == kMost)
      refuse("\"stop\" must be up to {} strings of up to {} bytes", kMost, kLongest);
    if (stop != "") stops.push_back(stop);
  }
  return stops;
}

LogitBias read_bias(const Json& given, int64_t vocab) {
  constexpr size_t kMost = 1024;
  LogitBias bias;
  for (const auto& [key, value] : given.items()) {
    const int64_t id = parse_integer(key).value_or(-1);
    if (!given.is_object() || id < 0 || id >= vocab || !value.is_number() ||
        std::abs(value.get<double>()) > 100 || bias.size() == kMost) {
      refuse("\"logit_bias\" must map up to {} ids below {} to numbers from -100 to 100", kMost,
             vocab);
    }
    bias[int32_t(id)] = value;
  }
  return bias;
}

// The fields that both endpoints have.
ApiRequest read_settings(Body& body, const ServedModel& model, int64_t usual_max_tokens) {
  ApiRequest request{.sampling = model.sampling, .stops = model.stops};
  request.n = body.number<int64_t>("n", {1, ApiRequest::kMostChoices}).value_or(1);
  request.max_tokens =
      body.number<int64_t>("max_completion_tokens", kCount)
          .value_or(body.number<int64_t>("max_tokens", kCount).value_or(usual_max_tokens));
  Sampling& sampling = request.sampling;
  sampling.temperature =
      body.number<double>("temperature", {0, 100}).value_or(sampling.temperature);
  if (!body.flag("do_sample", true)) sampling.temperature = 0;
  sampling.top_p = body.number<double>("top_p", kFraction).value_or(sampling.top_p);
  sampling.top_k = std::max<int64_t>(
      0, body.number<int64_t>("top_k", {-1, kSize.most}).value_or(sampling.top_k));
  sampling.repetition_penalty =
      body.number<double>("repetition_penalty", {0.01, 100}).value_or(sampling.repetition_penalty);
  request.presence_penalty = body.number<double>("presence_penalty", {-2, 2}).value_or(0);
  request.frequency_penalty = body.number<double>("frequency_penalty", {-2, 2}).value_or(0);
  request.bias = read_bias(body.take("logit_bias"), model.vocab);
  request.seed = body.number<int64_t>("seed", {-0x1p63, 0x1p63}).value_or(std::random_device()());
  if (const Json& stops = body.take("stop"); !stops.is_null()) request.stops = read_stops(stops);
  request.end_tokens = model.end_tokens;
  request.stream = body.flag("stream", false);
  if (const Json& options = body.take("stream_options"); !options.is_null())
    request.streams_usage = JsonObject(options, "\"stream_options\"").get("include_usage", false);
  return request;
}

// Each entry takes some 200 bytes while its reply is written.
void limit_log_probs(ApiRequest& request) {
  constexpr int64_t kMostEntries = 1 << 21;
  int64_t tokens = kMostEntries / (2 + request.top_logprobs.value()) / request.n;
  for (const std::vector<int32_t>& ids : request.prompts)
    tokens -= request.echo ? std::ssize(ids) : 0;
  if (tokens < std::ssize(request.prompts))
    refuse("the reply would have over {} log-probabilities; split the request, or ask for fewer",
           human_count(kMostEntries));
  request.max_tokens = std::min(request.max_tokens, tokens / std::ssize(request.prompts));
}

ApiRequest finished(ApiRequest request, Body& body, const ServedModel& model) {
  if (body.flag("ignore_eos", false)) request.end_tokens.clear();
  body.refuse_the_rest();
  if (request.top_logprobs) limit_log_probs(request);
  for (const std::vector<int32_t>& ids : request.prompts) {
    if (ids.empty()) refuse("the prompt is empty; give it some text");
    if (std::ranges::max(ids) >= model.vocab)
      refuse("the prompt has a token that the tokenizer knows and the model does not; remove it");
    if (std::ssize(ids) <= model.context) continue;
    throw ApiError{400,
                   fmt::format("the prompt has {} tokens and the context is {}; shorten it",
                               ids.size(), model.context),
                   "context_length_exceeded"};
  }
  return request;
}

std::vector<int32_t> encode_text_prompt(const std::string& text, const ServedModel& model) {
  std::vector<int32_t> ids = model.verbatim.encode_prompt(text);
  // An empty prompt asks for a new document.
  if (const auto end = model.tokenizer.end_of_document(); ids.empty() && end) ids.push_back(*end);
  return ids;
}

// The messages are read again, as those of a training row are, and with their keys in order.
Chat read_chat(std::string_view text, bool with_tools) try {
  const jinja::Value all = jinja::from_json(text, kRequest);
  jinja::Collection kept{jinja::Collection::kDict};
  for (const std::string_view key : {"messages", "chat_template_kwargs", "tools"}) {
    const jinja::Value* value = all.as_dict()->find(key);
    if (value && (with_tools || key != "tools")) kept.set(key, *value);
  }
  Fields fields(kept, {});
  Chat chat;
  add_messages(fields, "messages", Turns::kPrompt, chat);
  add_chat_fields(fields, chat);
  for (ChatMessage& message : chat.messages) {
    if (message.role == "developer") message.role = "system";
  }
  return chat;
} catch (const jinja::Stop&) {
  refuse("the messages are too large for a chat template; shorten them");
}

std::vector<int32_t> chat_prompt(const Chat& chat, const ServedModel& model) try {
  return model.chat.value().prompt(chat);
} catch (const Error& error) {
  // A client has no flags, and can leave a field out itself.
  const std::string_view message = error.what();
  const size_t flag = message.rfind(" by --ignore-fields");
  if (flag == message.npos) throw;
  refuse("{}", message.substr(0, flag));
}

// "" for any tool, or nothing if the model is free to call none.
std::optional<std::string> forced_tool(const Json& choice, const Json& tools) {
  if (choice.is_null() || choice == "auto" || choice == "none") return std::nullopt;
  const auto name_in = [](const Json& tool) {
    const Json::json_pointer name("/function/name");
    return tool.contains(name) && tool[name].is_string() ? tool[name].get<std::string>() : "";
  };
  std::string name = name_in(choice);
  if (choice == "required" ? tools.empty()
                           : name.empty() || std::ranges::count(tools, name, name_in) == 0)
    refuse(R"("tool_choice" must be "auto", "none", "required" or a function among "tools")");
  return name;
}

// A call is forced by writing its start for the model.
void prepare_calls(const jinja::Value& tools, const std::optional<std::string>& forced,
                   const ServedModel& model, ApiRequest& request) {
  const std::optional<CallSyntax> syntax = call_syntax_of(model.chat.value());
  if (!syntax)
    refuse(
        "Megalith cannot read the tool calls of this model's chat template; leave \"tools\" out");
  std::vector<int32_t>& prompt = request.prompts[0];
  const std::string end =
      model.tokenizer.decode(std::span(prompt).last(std::min<size_t>(prompt.size(), 12)));
  const bool is_thinking = trimmed(end).ends_with(kThinkOpen);
  request.call_parser.emplace(*syntax, tools, is_thinking && !forced);
  if (!forced) return;
  request.forced_start = start_of_call(*syntax, *forced);
  const std::string text = (is_thinking ? "\n</think>\n\n" : "") + request.forced_start;
  std::ranges::copy(model.verbatim.encode(text), std::back_inserter(prompt));
}

}  // namespace

ApiRequest read_completion_request(std::string_view text, const ServedModel& model) {
  constexpr int64_t kUsualMaxTokens = 16;  // OpenAI's.
  Body body(text, model);
  ApiRequest request = read_settings(body, model, kUsualMaxTokens);
  request.echo = body.flag("echo", false);
  request.top_logprobs = body.number<int64_t>("logprobs", {0, LogProbs::kMostAlternatives});
  const Json& given = body.take("prompt");
  if (given.empty()) refuse("there is no \"prompt\"; give a text, token ids, or a list of either");
  const bool is_list = given.is_array() && !given[0].is_number();
  if (is_list && std::ssize(given) * request.n > ApiRequest::kMostChoices)
    refuse("a request may ask for {} choices in all; split it", ApiRequest::kMostChoices);
  for (const Json& prompt : is_list ? given : Json::array({given})) {
    request.prompts.push_back(prompt.is_string() ? encode_text_prompt(prompt, model)
                                                 : body.ids(prompt, "prompt"));
  }
  return finished(std::move(request), body, model);
}

ApiRequest read_chat_request(std::string_view text, const ServedModel& model) {
  Body body(text, model);
  if (!model.chat) refuse("{}", model.why_no_chat);
  ApiRequest request = read_settings(body, model, model.context);
  request.is_chat = true;
  std::ranges::copy(model.chat->stop_ids(), std::back_inserter(request.end_tokens));
  const auto top = body.number<int64_t>("top_logprobs", {0, LogProbs::kMostAlternatives});
  if (body.flag("logprobs", false) || top > 0) request.top_logprobs = top.value_or(0);
  request.allows_parallel_calls = body.flag("parallel_tool_calls", true);

  if (const Json& messages = body.take("messages"); !messages.is_array() || messages.empty())
    refuse(R"(there are no "messages"; give a list of {{"role": ..., "content": ...}})");
  body.take("chat_template_kwargs");
  const Json& choice = body.take("tool_choice");
  const std::optional<std::string> forced = forced_tool(choice, body.take("tools"));
  Chat chat = read_chat(text, /*with_tools=*/choice != "none");
  request.prompts = {chat_prompt(chat, model)};
  if (const jinja::Value* tools = chat.variables.find("tools"); tools && tools->as_list())
    prepare_calls(*tools, forced, model, request);
  return finished(std::move(request), body, model);
}

Json tokenize(std::string_view text, const ServedModel& model) {
  Body body(text, model);
  std::vector<int32_t> ids;
  if (body.take("messages").is_array()) {
    if (!model.chat) refuse("{}", model.why_no_chat);
    for (const char* key : {"tools", "chat_template_kwargs"}) body.take(key);
    ids = chat_prompt(read_chat(text, /*with_tools=*/true), model);
  } else {
    const Json& prompt = body.take("prompt");
    if (!prompt.is_string()) refuse(R"(there is no "prompt"; give a text there, or "messages")");
    const auto& words = prompt.get_ref<const std::string&>();
    ids = body.flag("add_special_tokens", true) ? model.verbatim.encode_prompt(words)
                                                : model.verbatim.encode(words);
  }
  body.refuse_the_rest();
  return {{"tokens", ids}, {"count", ids.size()}, {"max_model_len", model.context}};
}

Json detokenize(std::string_view text, const ServedModel& model) {
  Body body(text, model);
  const std::vector<int32_t> ids = body.ids(body.take("tokens"), "tokens");
  body.refuse_the_rest();
  return {{"prompt", model.tokenizer.decode(ids)}};
}

Json tokenizer_info(const ServedModel& model) {
  Json info = {{"eos_token", nullptr}, {"bos_token", nullptr}, {"chat_template", nullptr}};
  const Files files = model.chat ? model.chat->files() : model.tokenizer.files();
  for (const auto& [role, token] : SideFiles({}).replaced(files).roles()) info[role] = token;
  if (const std::optional<ChatSource> source = own_chat_source(files))
    info["chat_template"] = source->text;
  return info;
}

}  // namespace megalith
