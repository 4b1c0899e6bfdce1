// The server's endpoints, and who may call them.
#pragma once

#include <nlohmann/json.hpp>
#include <semaphore>

#include "serve/http.h"
#include "serve/scheduler.h"

namespace megalith {

// Its methods are the HttpHandlers.
class Api {
 public:
  // Without a key, it answers only programs on this machine.
  Api(const ServedModel& model, Scheduler& scheduler, std::string key, int64_t body_bytes);

  std::optional<HttpReply> screen(const IncomingRequest& request) const;
  HttpReply answer(const IncomingRequest& request);

 private:
  void check_caller(const IncomingRequest& request) const;
  HttpReply complete(const IncomingRequest& request, bool is_chat);
  Json model_json() const;

  const ServedModel& model_;
  Scheduler& scheduler_;
  std::string key_;
  int64_t body_bytes_, started_;
  Json tokenizer_info_;
  // Parsed JSON takes many times the memory of its text, so few threads hold any at once.
  std::counting_semaphore<> parsers_{2};
};

}  // namespace megalith
