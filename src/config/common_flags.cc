#include "config/common_flags.h"

namespace megalith {

DType Precision::type() const {
  if (fp32 + bf16 + fp16 > 1) refuse("--fp32, --bf16 and --fp16 exclude each other; keep one");
  return bf16 ? DType::kBF16 : fp16 ? DType::kF16 : DType::kF32;
}

void add_precision_flags(FlagTable& table, Precision& precision) {
  table.begin_group("Precision");
  table.stored
      .add("--fp32", precision.fp32,
           "Compute in fp32 (the default, except in training and generation on a GPU)")
      .topic = "type";
  table.stored.add("--bf16", precision.bf16, "In bf16").topic = "type";
  table.stored.add("--fp16", precision.fp16, "In fp16").topic = "type";
}

void add_data_flags(FlagTable& table, DataConfig& config) {
  table.begin_group("Data");
  const auto paths = [&](const std::string& name, Values& target, const std::string& help) {
    table.stored.add(name, "[WEIGHT] PATH", target, help).topic = "data";
  };
  paths("--data-path", config.paths,
        "Text, JSON Lines, examples in JSON or CSV, or the prefix of a .bin and .idx pair");
  paths("--train-data-path", config.train_paths, "Or the data of each split: for training");
  paths("--valid-data-path", config.valid_paths, "For validation");
  paths("--test-data-path", config.test_paths, "For the final test");
  table.stored.add("--mock-data", config.mock, "Or made-up tokens, for benchmarks").topic = "data";
  table.stored.add("--split", "T,V,T", config.split,
                   "Shares of --data-path (in training, 969,30,1; of examples, 95,5,0)");
  table.stored.add("--json-keys", "KEY", config.json_key,
                   "The field that holds the text (default text)");
  table.stored.add_choice<Ordering, Ordering>(
      "--sample-order", config.ordering,
      {{"megatron", Ordering::kMegatron},
       {"megatron-deepspeed", Ordering::kMegatronDeepSpeed},
       {"neox", Ordering::kNeox}},
      "Whose split and shuffle to follow (default megatron)");
  table.stored.add("--reset-position-ids", config.documents.reset_positions,
                   "Count positions from each document's start");
  table.stored.add("--reset-attention-mask", config.documents.reset_attention,
                   "Keep attention inside each document");
  table.stored.add("--eod-mask-loss", config.documents.mask_loss,
                   "Do not train on what follows an end token");
  table.stored.add("--eod-id", config.documents.end_token, {0, kSize.most},
                   "That token (default the tokenizer's or the model's)");
  table.stored.add("--data-cache-path", "DIR", config.cache_folder,
                   "Keep the tokens of text files here");

  table.begin_group("Examples");
  ExampleRules& rules = config.examples;
  table.stored.add_choice<std::optional<DataKind>, DataKind>(
      "--data-kind", config.kind,
      {{"examples", DataKind::kExamples}, {"documents", DataKind::kDocuments}},
      "Keep each row whole and apart, or lay them end to end (default: told from the fields)");
  table.stored
      .add_custom("--sft", Flag::Arity::kSwitch, "", "The same as examples",
                  [&config](const Values&) { config.kind = DataKind::kExamples; })
      .topic = "--data-kind";
  table.stored.add("--prompt-key", "KEY", rules.prompt_key, "The field that holds the prompt");
  table.stored.add("--completion-key", "KEY", rules.completion_key,
                   "The field that holds its answer");
  table.stored.add("--train-on-prompt", rules.train_on_prompt, "Count the prompts in the loss too");
  table.stored.add(
      "--chat-template", "NAME", rules.chat_template,
      "chatml, llama2, llama3, mistral, a Jinja file, or none (default the tokenizer's)");
  table.stored.add("--no-packing", rules.no_packing, "One example in a row");
}

void add_common_flags(FlagTable& table, CommonConfig& config) {
  table.begin_group("Machine and output");
  table.unstored.add_choice<Device, Device>(
      "--device", config.device,
      {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
      "Where to compute (default auto)");
  table.unstored.add("--threads", config.threads, kPositive,
                     "CPU threads (default: OMP_NUM_THREADS, else all granted cores)");
  table.unstored.add("--json", config.json, "Print the result as JSON");
}

void add_gpu_flags(FlagTable& table, GpuOptions& options) {
  using enum AttentionChoice;
  table.begin_group("GPU");
  // These are stored, since they choose the kernels and so the dropout masks.
  table.stored.add_choice<AttentionChoice, AttentionChoice>(
      "--attention-backend", options.attention,
      {{"auto", kAuto},
       {"fused", kFused},
       {"unfused", kUnfused},
       {"flash", kAuto},
       {"local", kUnfused}},
      "cuDNN's attention, or our slower kernels (default auto: cuDNN wherever it can)");
  table.stored
      .add("--allow-nondeterministic", options.allow_nondeterministic,
           "Let cuDNN sum attention's gradients in any order")
      .topic = "order";
  table.stored
      .add("--deterministic-mode", options.deterministic,
           "Repeat bit for bit even where that takes our slower attention")
      .topic = "order";
}

void add_tokenizer_flags(FlagTable& table, TokenizerConfig& config) {
  table.begin_group("Tokenizer");
  table.unstored.add("--tokenizer-type", "TYPE", config.type,
                     "bytes, or Megatron's name for the kind (default: told from the files)");
  table.unstored.add("--tokenizer-model", "PATH", config.model,
                     "A tokenizer.json, a SentencePiece model, a folder or a Hugging Face name");
  table.unstored.add("--vocab-file", "FILE", config.vocab_file, "GPT-2's vocab.json");
  table.unstored.add("--merge-file", "FILE", config.merge_file, "GPT-2's merges.txt");
}

}  // namespace megalith
