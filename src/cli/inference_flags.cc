#include "cli/inference_flags.h"

namespace megalith {

void add_chat_template_flags(FlagTable& table, PromptFlags& prompt) {
  table.add("--chat-template", "NAME", prompt.chat_template,
            "chatml, llama2, llama3, mistral, a Jinja file or a model's folder (default the "
            "tokenizer's)");
  table.add("--chat-template-kwargs", "JSON", prompt.template_variables,
            "Variables for the template, such as tools, where a chat does not set them");
}

void add_stop_flag(FlagTable& table, Values& stops) {
  table
      .add_custom("--stop", Flag::Arity::kOne, "TEXT", "End before this text. May be repeated",
                  [&stops](const Values& values) {
                    if (std::ranges::count(values, "") > 0)
                      refuse("--stop is empty; give it some text");
                    stops = values;
                  })
      .repeats = true;
}

void add_sampling_flags(FlagTable& table, GenerateConfig& config, bool& ignores_generation_config) {
  Sampling& sampling = config.sampling;
  table.add("--temperature", sampling.temperature, {}, "0 is greedy");
  table.add("--top-k", sampling.top_k, {0, kSize.most}, "Draw from this many tokens; 0 is all")
      .alias("--generate-top-k");
  table.add("--top-p", sampling.top_p, kFraction, "Draw from the likeliest that hold this share");
  table.add("--repetition-penalty", sampling.repetition_penalty, {0.01, 100},
            "Above 1, makes the text's own tokens less likely");
  add_stop_flag(table, config.stops);
  table.add("--ignore-generation-config", ignores_generation_config,
            "Take these defaults, and not those of the model's generation_config.json");
}

void add_engine_flags(FlagTable& table, GenerateConfig& config) {
  table.add("--batch-size", config.batch_size, {1, 4096}, "Sequences decoded at once");
  table.add_custom("--cache-size", Flag::Arity::kOne, "SIZE",
                   "The most for the KV cache, such as 8GiB (default 80% of what is free)",
                   [&config](const Values& values) {
                     config.cache_bytes = byte_value("--cache-size", values[0]);
                   });
  add_dmc_flags(table, config.dmc);
  add_tokenizer_flags(table, config.tokenizer);
  add_precision_flags(table, config.precision);
  add_common_flags(table, config.common);
  add_gpu_flags(table, config.common.gpu);
}

}  // namespace megalith
