#include "trace/engine.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/survey.h"
#include "formats/other_formats.h"
#include "formats/safetensors.h"
#include "tokenizer/components/pattern.h"
#include "trace/report/loader_report.h"

namespace megalith {
namespace {

// Names are rounded generously: a "1B" model may have 1.24 billion.
void require_size(const std::string& size, int64_t parameters) {
  constexpr double kLeeway = 1.3;
  if (size.empty()) return;
  const size_t power = std::string_view("kmbt").find(lower_case(size).back());
  const auto number = parse_real(size.substr(0, size.size() - (power != size.npos)));
  if (!number || *number <= 0)
    refuse("--size {} is no number of parameters; write it as 7B or 345M", size);
  const double ratio = double(parameters) / *number / std::pow(1000, power + 1);
  if (ratio > kLeeway || ratio < 1 / kLeeway) {
    refuse(
        "--size is {}, and the file holds {} parameters; it is not the model that it is said to be",
        size, human_count(parameters));
  }
}

void report_unread(const fs::path& file, const std::string& reason) {
  send_report({{"unread", {{file.string(), reason}}}});
}

void report_global(const fs::path& file, const std::string& name, Risk risk) {
  if (risk == Risk::kNone) return;
  // Every tensor in a plain pickle is stored so.
  const bool nests = name == "torch.storage._load_from_bytes";
  const std::string evidence =
      fmt::format("{:.200} in {}{}", name, file.string(),
                  nests                    ? ", which loads a further pickle"
                  : risk == Risk::kUnknown ? ", which is not known to be harmless"
                                           : "");
  send_report({{"globals", {{evidence, risk == Risk::kRunsCode && !nests}}}});
}

}  // namespace

void load_and_generate(const EngineConfig& config) {
  constexpr int64_t kNewTokens = 8;
  MEGALITH_CHECK(config.stages.size() == 3);
  // Memory that becomes executable is a finding, and only the sample should raise one.
  Pattern::never_compile();
  GenerateConfig run = config.generation;
  const Checkpoint checkpoint(run.load, HubFiles::kModel, {config.base});
  const ModelSpec& spec = checkpoint.config().spec;
  const int64_t parameters = table_of(spec).count();
  require_size(config.size, parameters);
  if (run.tokenizer.model.empty() && !holds_tokenizer(checkpoint.tokenizer_nearby())) {
    send_report({{"warnings",
                  {{"tokenizer",
                    "none lies near the model, so the prompt is one id and the text is ids; "
                    "--tokenizer names one"}}}});
    run.prompt = {.tokens = {0}};
  }
  run.sampling.temperature = 0;
  run.max_new_tokens = kNewTokens;
  run.ignore_end = true;
  const auto backend = run.common.open();
  Listener listener;
  listener.has_tokenizer = [&] { mark_stage(config.stages[0]); };
  listener.has_weights = [&](bool uses_dmc) {
    send_report({{"extra",
                  {{"parameters", parameters},
                   {"architecture", describe(spec)},
                   {"format", checkpoint.format()},
                   {"dmc", uses_dmc},
                   {"device", backend->describe()}}}});
    mark_stage(config.stages[1]);
  };
  listener.done = [&](const Generation& result) {
    send_report({{"extra",
                  {{"text", result.text},
                   {"tokens", result.tokens},
                   {"cache_compression", result.compression.overall()}}}});
    mark_stage(config.stages[2]);
  };
  generate(run, checkpoint, *backend, listener);
}

void load_tensors(const EngineConfig& config) {
  const std::string& path = config.paths.at(0);
  if (!path.ends_with(".safetensors") && !is_safetensors(MappedFile(path).bytes())) {
    refuse_other_format(path, MappedFile(path).bytes());
    refuse("{} is no safetensors file; for one of torch.save's, use --loader pytorch", path);
  }
  const TensorFiles files(path);
  int64_t parameters = 0;
  std::map<std::string, int64_t> types;
  for (const auto& [name, tensor] : files.tensors()) {
    parameters += elements_in(tensor.shape).value_or(0);
    ++types[tensor.type_name];
  }
  send_report(
      {{"extra",
        {{"tensors", files.tensors().size()}, {"parameters", parameters}, {"types", types}}}});
  mark_stage(config.stages.at(0));
}

void survey_globals(const EngineConfig& config) {
  for (const std::string& path : config.paths) {
    for (const FileSurvey& file : survey_files(path, path)) {
      if (!file.damage.empty()) report_unread(file.path, file.damage);
      for (const auto& [name, risk] : file.globals) report_global(file.path, name, risk);
    }
    std::error_code no_folder;
    for (const auto& entry : fs::recursive_directory_iterator(path, no_folder)) {
      if (access(entry.path().c_str(), R_OK) != 0)
        report_unread(entry,
                      entry.path().string() + " cannot be read, or is a link that leads out");
    }
  }
}

}  // namespace megalith
