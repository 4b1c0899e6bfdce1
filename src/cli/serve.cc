#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/inference_flags.h"
#include "config/job_file.h"
#include "io/json.h"
#include "serve/server.h"

namespace megalith {
namespace {

class ServeCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    GenerateConfig& model = config_.model;
    HttpLimits& limits = config_.limits;
    table.begin_group("Model");
    table.add("--load", "MODEL", model.load,
              "A checkpoint, an adapter, or a Hugging Face folder or name");
    add_base_model_flags(table, model.base_model);
    table.add("--served-model-name", "NAME", config_.name,
              "What clients call it (default as in --load)");
    table.add("--max-model-len", config_.context, kSize,
              "Tokens in a prompt and its answer (default the model's context)");
    add_chat_template_flags(table, model.prompt);
    table.begin_group("Server");
    table.add("--host", "ADDRESS", config_.host,
              "Listen here. Any but loopback needs an API key (default 127.0.0.1)");
    table.add("--port", config_.port, {0, 65535}, "0 takes any free one");
    table.add("--api-key", "KEY", config_.api_key,
              "What clients must send. MEGALITH_API_KEY keeps it out of the list of processes");
    table.add("--max-queue", config_.max_waiting, {0, 1 << 20},
              "Sequences that may wait for their turn");
    table.add("--max-connections", limits.connections, {1, 1 << 14}, "Open at once");
    table.add_custom("--max-body-size", Flag::Arity::kOne, "SIZE", "Of a request (default 8MiB)",
                     [&](const Values& values) {
                       limits.body_bytes = byte_value("--max-body-size", values[0]);
                     });
    table.add("--idle-timeout", limits.idle_seconds, {0.1, 1e6},
              "Seconds for a client to send a request, or to accept a part of a reply");
    table.begin_group("Generation, where a request does not say");
    add_sampling_flags(table, model, config_.ignores_generation_config);
    add_engine_flags(table, model);
    add_job_file_flag(table);
  }

  int run(const Settings& typed) override {
    if (config_.model.load.empty()) refuse("there is no model to serve; add --load MODEL");
    const char* variable = std::getenv("MEGALITH_API_KEY");
    if (variable && config_.api_key.empty()) config_.api_key = trimmed(variable);
    if (variable && config_.api_key.empty())
      refuse("MEGALITH_API_KEY is empty; give it a key, or unset it");
    if (words_of(config_.api_key).size() > 1) refuse("the API key has white space; choose another");
    return 128 + serve(config_, typed, [&](const std::string& url, const std::string& name) {
             print_result(config_.model.common.json
                              ? dump_json({{"url", url}, {"model", name}}) + "\n"
                              : fmt::format("serving {} at {}\n", on_one_line(name), url));
           });
  }

 private:
  ServeConfig config_;
};

}  // namespace

std::unique_ptr<Command> make_serve_command() { return std::make_unique<ServeCommand>(); }

}  // namespace megalith
