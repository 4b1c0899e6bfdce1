#include "serve/server.h"

#include <malloc.h>
#include <sys/resource.h>

#include <thread>

#include "base/caught.h"
#include "base/log.h"
#include "base/os/interrupt.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "checkpoint/loaded_model.h"
#include "infer/generation_config.h"
#include "serve/api.h"

namespace megalith {
namespace {

// A connection takes two descriptors, and as many again may be closing.
void allow_descriptors(int64_t connections) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max / 4 >= rlim_t(connections + 64)) return;
  throw Error(Status::kRefused, cause::kTooFewFiles,
              fmt::format("{} open files are too few for --max-connections {}; lower it, or raise "
                          "`ulimit -n`",
                          limit.rlim_max, connections));
}

// A model whose template we cannot follow still serves completions.
void open_chat(const PromptFlags& flags, ServedModel& model) {
  model.why_no_chat =
      "this model has no chat template; use /v1/completions, or start the server with "
      "--chat-template";
  const ChatOptions options{.variables = parse_template_variables(flags.template_variables),
                            .end_tokens = model.end_tokens};
  try {
    model.chat = ChatFormat::open(model.tokenizer, flags.chat_template, options);
  } catch (const Error& error) {
    if (!flags.chat_template.empty()) throw;
    model.why_no_chat = error.what();
  }
  info("format: {}", model.chat ? model.chat->describe() : model.why_no_chat);
}

// After a stop signal, the requests that were taken get some time to finish.
void run_engine(Scheduler& scheduler, HttpServer& server) {
  constexpr double kSecondsBetweenChores = 0.5, kSecondsToSayWhy = 1;
  const ApiError stopping{503, "the server is stopping"};
  std::exception_ptr failure;
  try {
    std::optional<Stopwatch> signalled;
    for (Stopwatch chores;
         !signalled || (server.is_answering() && signalled->seconds() < kSecondsToStop);) {
      scheduler.step();
      if (interrupt_signal() && !signalled) {
        signalled.emplace();
        scheduler.refuse_new(stopping);
      }
      if (chores.seconds() < kSecondsBetweenChores) continue;
      server.close_idle_connections();
      malloc_trim(0);  // Each thread's heap would otherwise keep its largest request's memory.
      chores = {};
    }
    scheduler.fail_all(stopping);
  } catch (...) {
    scheduler.fail_all({500, caught_error().what()});
    failure = std::current_exception();
  }
  for (const Stopwatch clock; server.is_answering() && clock.seconds() < kSecondsToSayWhy;)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int serve(ServeConfig config, const Settings& typed,
          const std::function<void(const std::string&, const std::string&)>& on_ready) {
  constexpr int64_t kLabelsInPass = 128;
  GenerateConfig& own = config.model;
  allow_descriptors(config.limits.connections);
  ListeningSocket listening(config.host, config.port);
  if (!listening.is_loopback && config.api_key.empty()) {
    refuse(
        "--host {} lets other machines in, so it needs an API key; set MEGALITH_API_KEY to a long "
        "secret",
        config.host);
  }

  const auto backend = own.common.open();
  const Checkpoint checkpoint(own.load, HubFiles::kModel, own.base_model);
  const ModelSpec& spec = checkpoint.config().spec;
  info("model: {}: {}", checkpoint.folder().string(), describe(spec));
  if (config.context > spec.max_positions)
    refuse("--max-model-len is past the model's context of {}; lower it", spec.max_positions);
  if (!config.ignores_generation_config)
    follow_generation_config(checkpoint.side_file("generation_config.json"), typed, own,
                             /*always_samples=*/true);
  const auto tokenizer = open_tokenizer(own.tokenizer, checkpoint.tokenizer_nearby());
  if (!tokenizer)
    refuse("{} has no tokenizer; name one with --tokenizer-model", checkpoint.folder().string());
  info("tokenizer: {}", tokenizer->describe());
  ServedModel served{.name = config.name.empty() ? own.load : config.name,
                     .tokenizer = *tokenizer,
                     .vocab = spec.vocab,
                     .context = config.context.value_or(spec.max_positions),
                     .end_tokens = checkpoint.config().end_tokens,
                     .sampling = own.sampling,
                     .stops = own.stops};
  open_chat(own.prompt, served);
  if (const auto end = tokenizer->end_of_document()) served.end_tokens.push_back(*end);

  LoadedModel model(checkpoint, *backend, own.precision.given(),
                    {.slots = own.batch_size,
                     .positions = served.context,
                     .bytes = own.cache_bytes,
                     .dmc = choose_dmc(own.dmc, checkpoint, own.load),
                     .max_labels = kLabelsInPass,
                     .takes_biases = true});
  info("{} sequences at once, of up to {} tokens, in a KV cache of up to {}", own.batch_size,
       human_count(served.context), human_bytes(model.decoder().cache().capacity_bytes()));
  Scheduler scheduler(model.decoder(), config.max_waiting);
  Api api(served, scheduler, config.api_key, config.limits.body_bytes);
  const std::string url = listening.url + "/v1";
  catch_interrupts("\nstopping; a second Ctrl-C drops the requests that are running\n");
  HttpServer server(std::move(listening), config.limits,
                    {[&](const IncomingRequest& request) { return api.screen(request); },
                     [&](const IncomingRequest& request) { return api.answer(request); }});
  on_ready(url, served.name);
  run_engine(scheduler, server);
  return interrupt_signal();
}

}  // namespace megalith
