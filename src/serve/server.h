// The `serve` command: one model behind OpenAI's protocol.
#pragma once

#include "infer/generate.h"
#include "serve/http.h"

namespace megalith {

struct ServeConfig {
  GenerateConfig model{.sampling = {.temperature = 1}};  // It has no prompts.
  bool ignores_generation_config = false;
  std::string name, host = "127.0.0.1", api_key;
  int64_t port = 8000, max_waiting = 256;
  std::optional<int64_t> context;
  HttpLimits limits;
};

// Serves until a stop signal, and returns that. `on_ready` gets the URL and the model's name.
int serve(ServeConfig config, const Settings& typed,
          const std::function<void(const std::string&, const std::string&)>& on_ready);

}  // namespace megalith
