#include "serve/api.h"

#include <openssl/crypto.h>
#include <re2/re2.h>

#include <ctime>

#include "base/caught.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "serve/reply.h"

namespace megalith {
namespace {

constexpr int kClientGone = 499;  // As nginx logs it.
constexpr std::string_view kModelPath = "/v1/models/";

// The log never holds a prompt or an answer.
void log_request(const IncomingRequest& request, int status, std::string_view details) {
  info("{:.10} {:.80} {} {}", request.method, request.path, status, details);
}

ApiError caught_api_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (...) {
    const Error error = caught_error();
    return {error.status() == Status::kRefused ? 400 : 500, error.what()};
  }
}

HttpReply caught_reply(const IncomingRequest& request) {
  const ApiError error = caught_api_error();
  // What is wrong with a request may quote its text.
  log_request(request, error.status, error.status == 400 ? "a bad request" : error.message);
  return {error.status, dump_json(error_json(error))};
}

// Holds one of a semaphore's permits.
class Permit {
 public:
  explicit Permit(std::counting_semaphore<>& permits) : permits_(permits) { permits.acquire(); }
  Permit(const Permit&) = delete;
  ~Permit() { permits_.release(); }

 private:
  std::counting_semaphore<>& permits_;
};

// A completion on its way to a client. However it ends, its place in the engine is freed.
class Delivery {
 public:
  Delivery(const IncomingRequest& http, ApiRequest request, const ServedModel& model)
      : http_(http),
        ticket_(std::make_shared<Ticket>(std::move(request), model)),
        writer_(ticket_->request(), model) {}
  Delivery(const Delivery&) = delete;
  ~Delivery() { ticket_->cancel(); }

  const std::shared_ptr<Ticket>& ticket() const { return ticket_; }

  // Even a stream waits for its first token, so that a failure until then has its own status.
  void wait() {
    while ((updates_ = ticket_->wait()).empty()) {
      if (http_.client_is_gone()) throw ApiError{kClientGone, "the client has gone"};
    }
  }

  std::string whole() {
    std::string body = dump_json(writer_.whole(updates_));
    log();
    return body;
  }

  std::string next_events() try {
    if (has_ended_) return "";
    if (updates_.empty()) wait();
    std::string events;
    for (const Json& chunk : writer_.chunks(std::exchange(updates_, {})))
      events += "data: " + dump_json(chunk) + "\n\n";
    has_ended_ = writer_.is_finished();
    if (has_ended_) log();
    return has_ended_ ? events + "data: [DONE]\n\n" : events;
  } catch (...) {
    has_ended_ = true;
    return "data: " + caught_reply(http_).body + "\n\n";
  }

 private:
  void log() const {
    log_request(http_, 200,
                fmt::format("{} prompt and {} new tokens in {:.2f} s", writer_.prompt_tokens(),
                            writer_.completion_tokens(), clock_.seconds()));
  }

  const IncomingRequest& http_;
  std::shared_ptr<Ticket> ticket_;
  ReplyWriter writer_;
  std::vector<ChoiceUpdate> updates_;
  Stopwatch clock_;
  bool has_ended_ = false;
};

// Empty for a path that we do not have.
std::string_view method_for(const std::string& path) {
  for (const char* known :
       {"/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"}) {
    if (path == known) return "POST";
  }
  const bool is_read = path == "/v1/models" || path.starts_with(kModelPath) || path == "/health" ||
                       path == "/tokenizer_info";
  return is_read ? "GET" : "";
}

}  // namespace

Api::Api(const ServedModel& model, Scheduler& scheduler, std::string key, int64_t body_bytes)
    : model_(model),
      scheduler_(scheduler),
      key_(std::move(key)),
      body_bytes_(body_bytes),
      started_(std::time(nullptr)),
      tokenizer_info_(tokenizer_info(model)) {}

void Api::check_caller(const IncomingRequest& request) const {
  if (key_.empty()) {
    // Any web page can make a browser call a loopback address, by the page's own name if its DNS
    // says so.
    static const RE2 kLocal(R"((?i)(https?://)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?)");
    for (const char* name : {"Host", "Origin"}) {
      if (RE2::FullMatch(std::string(request.header(name).value_or("localhost")), kLocal)) continue;
      throw ApiError{403, fmt::format("the {} header names another machine; use 127.0.0.1, or give "
                                      "the server an API key",
                                      name)};
    }
    return;
  }
  const std::vector<std::string> words = words_of(request.header("Authorization").value_or(""));
  if (words.size() != 2 || lower_case(words[0]) != "bearer" || words[1].size() != key_.size() ||
      CRYPTO_memcmp(words[1].data(), key_.data(), key_.size()) != 0) {
    throw ApiError{401, "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"",
                   "invalid_api_key"};
  }
}

std::optional<HttpReply> Api::screen(const IncomingRequest& request) const try {
  if (request.path != "/health") check_caller(request);
  const std::string_view method = method_for(request.path);
  if (method.empty())
    throw ApiError{
        404, "there is no such path; use /v1/chat/completions, /v1/completions or /v1/models"};
  if (method != request.method) throw ApiError{405, fmt::format("this path takes {}", method)};
  if (request.is_too_large) {
    throw ApiError{413, fmt::format("the body is over {}; shorten it, or raise --max-body-size",
                                    human_bytes(body_bytes_))};
  }
  return std::nullopt;
} catch (...) {
  return caught_reply(request);
}

Json Api::model_json() const {
  return {{"id", model_.name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "megalith"},
          {"max_model_len", model_.context}};
}

HttpReply Api::complete(const IncomingRequest& request, bool is_chat) {
  const auto read = [&] {
    const Permit permit(parsers_);
    return (is_chat ? read_chat_request : read_completion_request)(request.body, model_);
  };
  const auto delivery = std::make_shared<Delivery>(request, read(), model_);
  scheduler_.submit(delivery->ticket());
  delivery->wait();
  if (delivery->ticket()->request().stream)
    return {.next_events = [delivery] { return delivery->next_events(); }};
  const Permit permit(parsers_);
  return {.body = delivery->whole()};
}

HttpReply Api::answer(const IncomingRequest& request) try {
  const std::string& path = request.path;
  const auto reply = [](const Json& json) { return HttpReply{.body = dump_json(json)}; };
  if (path.starts_with(kModelPath)) {
    if (path.substr(kModelPath.size()) == model_.name) return reply(model_json());
    throw ApiError{404, "there is no such model; /v1/models has the name", "model_not_found"};
  }
  if (path.ends_with("/completions")) return complete(request, path == "/v1/chat/completions");
  if (path == "/health") return reply({{"status", "ok"}});
  if (path == "/tokenizer_info") return reply(tokenizer_info_);
  if (path == "/v1/models")
    return reply({{"object", "list"}, {"data", Json::array({model_json()})}});
  const Permit permit(parsers_);
  return reply(path == "/tokenize" ? tokenize(request.body, model_)
                                   : detokenize(request.body, model_));
} catch (...) {
  return caught_reply(request);
}

}  // namespace megalith
