#include "checkpoint/convert.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/os/interrupt.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "checkpoint/hf/bitsandbytes.h"
#include "checkpoint/load.h"
#include "checkpoint/peft/adapter.h"
#include "checkpoint/peft/merge_rounding.h"
#include "cli/command.h"
#include "config/flags/common.h"
#include "config/job_file.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

// `error` is that of rounding to the type that was asked for, or else to the base's.
DType choose_merged_type(std::optional<DType> asked, DType stored, double error, bool to_gguf) {
  const DType type = asked.value_or(stored);
  if (type == DType::kF32) return type;
  const std::string measure =
      fmt::format("rounding to {} changes the adapter's update by {:.1f}%{}", name_of(type),
                  100 * error, error < 1 ? "" : " or more");
  if (error <= kHarmlessRounding) {
    info("merge: {}", measure);
  } else if (asked) {
    warn_of("merge-rounded", "{}; --fp32 keeps all of it", measure);
  } else {
    info("merge: {}, so the result is fp32; {}", measure,
         to_gguf ? "--fp16 or --quantize q8_0 makes it smaller"
                 : "load it in fp32 too, as vLLM does with --dtype float32");
    return DType::kF32;
  }
  return type;
}

class ConvertCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    using enum Conversion::Target;
    table.begin_group("Conversion");
    table.add("--load", "MODEL", load_, "A checkpoint in any format, or a Hugging Face name");
    add_base_model_flags(table, base_model_);
    table.add("--save", "DIR", save_, "A new folder for the result, or a new NAME.gguf");
    table.add_choice<Conversion::Target, Conversion::Target>(
        "--to", target_, {{"hf", kHuggingFace}, {"megatron", kMegatron}, {"gguf", kGguf}},
        "(default hf, or gguf for NAME.gguf)");
    table.add("--merge-lora", merge_, "Add an adapter into its base's weights");
    table.add(
        "--fp32", precision_.fp32,
        "Write fp32 (default: each tensor's stored type, unless that would round a merge away)");
    table.add("--bf16", precision_.bf16, "Write bf16");
    table.add("--fp16", precision_.fp16, "Write fp16");
    table.add_custom("--quantize", Flag::Arity::kOne, "q8_0", "Write GGUF's matrices in 8 bits",
                     [this](const Values& values) {
                       in_q8_ = lower_case(values[0]) == "q8_0";
                       if (in_q8_) return;
                       refuse(
                           "--quantize takes only q8_0; for {:.20}, leave it out and run "
                           "llama.cpp's llama-quantize on the result",
                           values[0]);
                     });
    table.add("--json", json_, "Print the result as JSON");
    add_tokenizer_flags(table, tokenizer_);
    add_job_file_flag(table);
  }

  int run(const Settings& given) override {
    if (load_.empty()) refuse("there is no model to convert; add --load MODEL");
    if (save_.empty()) refuse("there is nowhere to write; add --save DIR");
    const DType type = precision_.type();
    const bool to_gguf = choose_target(given);
    require_new_folder(save_);
    const Checkpoint checkpoint(load_, HubFiles::kModel, base_model_);
    ModelConfig config = checkpoint.config();
    info("model: {}: {}", checkpoint.folder().string(), describe(config.spec));
    if (to_gguf && was_trained_for_dmc(checkpoint))
      refuse("{} was trained for DMC, which llama.cpp lacks; run it with `megalith serve`", load_);
    if (to_gguf && config.is_tower) info("the GGUF file holds only the text model");
    merge_ |= to_gguf && config.spec.lora;
    warn_of_dmc(checkpoint, "which only Megalith and NVIDIA's DMC branch of Megatron can apply");
    if (merge_ && !config.spec.lora) refuse("{} is no adapter; leave --merge-lora out", load_);
    if (!merge_ && config.spec.lora)
      refuse("{} is a LoRA adapter; add --merge-lora to make a whole model of it", load_);
    check_four_bits(checkpoint);
    ParamTable table = table_of(config.spec);
    Weights weights = checkpoint.weights(table);
    DType stored = weights[table.find("final_norm.weight").index].type();
    // fp16 keeps three more bits than bf16, which a merged update needs.
    if (to_gguf && (merge_ || stored == DType::kF32)) stored = DType::kF16;
    std::optional<DType> written;
    if (precision_.fp32 || type != DType::kF32) written = type;
    Json result = {{"folder", save_}};
    if (merge_) {
      weights = merge_adapters(config, table, std::move(weights));
      config.spec = config.spec.base();
      table = table_of(config.spec);
    }
    // Q8_0 rounds the base as well, so an update survives on average.
    if (merge_ && !in_q8_) {
      const double error =
          rounding_error(table, checkpoint.base_weights(table), weights, written.value_or(stored));
      written = choose_merged_type(written, stored, error, to_gguf);
      result["type"] = name_of(*written);
      result["rounding_error"] = written == DType::kF32 ? 0 : error;
    } else if (config.spec.four_bit || to_gguf) {
      config.spec = config.spec.base();
      written = written.value_or(stored);
    }

    if (to_gguf) result["type"] = in_q8_ ? "q8_0" : name_of(written.value());

    const auto tokenizer = open_tokenizer(tokenizer_, checkpoint.tokenizer_folder());
    if (to_gguf && !tokenizer)
      refuse("{} has no tokenizer, and GGUF needs one; name it with --tokenizer-model", load_);
    const Conversion conversion{config,
                                table,
                                weights,
                                side_files(checkpoint, tokenizer.get(), config),
                                target_,
                                written,
                                checkpoint.other_towers(),
                                tokenizer.get(),
                                in_q8_,
                                dmc_arguments(checkpoint)};
    if (target_ == Conversion::Target::kHuggingFace && config.family == "megalith") {
      warn_of("megalith-only",
              "no Hugging Face class has this architecture, so only Megalith will open the result");
    }
    const auto bytes = write_converted(conversion, save_);
    if (!bytes) return 128 + interrupt_signal();
    result.update({{"parameters", table.count()}, {"bytes", *bytes}});
    print_result(json_ ? dump_json(result) + "\n"
                       : fmt::format("{}: {} parameters, {}\n", on_one_line(save_),
                                     human_count(table.count()), human_bytes(*bytes)));
    return 0;
  }

 private:
  // Returns whether it is GGUF.
  bool choose_target(const Settings& given) {
    if (names_gguf_file(save_) && !given.contains("--to")) target_ = Conversion::Target::kGguf;
    const bool to_gguf = target_ == Conversion::Target::kGguf;
    if (!to_gguf && (in_q8_ || names_gguf_file(save_)))
      refuse("{} is for GGUF; use --to gguf",
             in_q8_ ? "--quantize" : "a --save that ends in .gguf");
    if (in_q8_ && precision_.given())
      refuse("--quantize chooses the type; leave --fp32, --bf16 and --fp16 out");
    return to_gguf;
  }

  void check_four_bits(const Checkpoint& checkpoint) const {
    if (!checkpoint.config().spec.four_bit) return;
    if (!merge_ && checkpoint.config().is_quantized_on_load)
      refuse(
          "convert writes no 4-bit weights; leave --load-in-4bit out, and give it to the command "
          "that runs the model");
    for (const auto& [name, tensor] : checkpoint.other_towers()) {
      if (!is_quant_state(name)) continue;
      refuse(
          "{} is in 4 bits, and only the text model can be dequantised; name the original model{}",
          name, merge_ ? " with --lora-base, and add --load-in-4bit" : "");
    }
    info("the result holds the 4-bit model's weights, dequantised");
  }

  // A config that was made from stored args learns its end token here.
  std::map<std::string, std::string> side_files(const Checkpoint& checkpoint,
                                                const Tokenizer* tokenizer,
                                                ModelConfig& config) const {
    std::map<std::string, std::string> files = checkpoint.other_files();
    if (tokenizer) {
      if (tokenizer->vocab_size() > config.spec.vocab) {
        warn_of("odd-tokenizer",
                "the tokenizer has {} tokens and the model {}; is it the model's own?",
                human_count(tokenizer->vocab_size()), human_count(config.spec.vocab));
      }
      for (const auto& [name, bytes] : tokenizer->files()) files[name] = bytes;
      if (config.end_tokens.empty() && !fs::exists(checkpoint.folder() / "config.json")) {
        config = make_model_config(config.spec, config.dropout, tokenizer->end_of_document());
      }
    } else {
      warn_of("odd-tokenizer",
              "{} has no tokenizer, so the result has none; --tokenizer-model adds one", load_);
    }
    if (const fs::path path = checkpoint.side_file("generation_config.json"); fs::exists(path)) {
      files[path.filename()] = read_bytes(path);
    }
    add_dmc_file(checkpoint, files);
    return files;
  }

  std::string load_, save_;
  BaseModel base_model_;
  Conversion::Target target_ = Conversion::Target::kHuggingFace;
  Precision precision_;
  TokenizerConfig tokenizer_;
  bool merge_ = false, in_q8_ = false, json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace megalith
