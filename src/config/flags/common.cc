#include "config/flags/common.h"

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

namespace {

Flag& add_mark_flag(FlagAdder& table, const char* name, DocumentMarks meaning,
                    std::optional<DocumentMarks>& marks, const char* help) {
  Flag& flag = table.add_custom(name, Flag::Arity::kSwitch, "", help, [=, &marks](const Values&) {
    if (marks.value_or(meaning) != meaning)
      refuse("--add-bos, --no-bos and --legacy-documents rule each other out; keep one");
    marks = meaning;
  });
  flag.topic = "document marks";
  // A resume lists only the stored flags that somebody chose.
  if (meaning != DocumentMarks::kEndOnly) flag.current = [] { return Values(); };
  return flag;
}

}  // namespace

void add_document_mark_flags(FlagAdder& table, std::optional<DocumentMarks>& marks) {
  add_mark_flag(
      table, "--add-bos", DocumentMarks::kTokenizers, marks,
      "Give text the special tokens that its tokenizer adds, such as <s> (default as in Megatron)")
      .alias("--tokenizer-hf-include-special-tokens");
  add_mark_flag(table, "--no-bos", DocumentMarks::kEndOnly, marks, "Leave those special tokens out")
      .alias("--tokenizer-hf-no-include-special-tokens");
}

std::optional<DocumentMarks> stored_document_marks(const Settings& stored) {
  if (stored.contains("--add-bos")) return DocumentMarks::kTokenizers;
  if (stored.contains("--no-bos")) return DocumentMarks::kEndOnly;
  const auto kind = stored.find("--data-kind");
  if (stored.contains("--sft") || (kind != stored.end() && kind->second == Values{"examples"}))
    return std::nullopt;
  // Release 0.1.0 stored none of the three flags, and every later release stores one of them.
  const bool has_data = stored.contains("--data-path") || stored.contains("--train-data-path");
  return has_data ? std::optional(DocumentMarks::kFirstRelease) : std::nullopt;
}

void add_data_flags(FlagTable& table, DataConfig& config) {
  table.begin_group("Data");
  const auto paths = [&](const std::string& name, Values& target, const std::string& help) {
    table.stored.add(name, "[WEIGHT] PATH", target, help).topic = "data";
  };
  paths("--data-path", config.paths,
        "A file, folder, glob or hub name of text or rows, or the prefix of a .bin and .idx pair");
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
  add_document_mark_flags(table.stored, config.marks);
  add_mark_flag(table.stored, "--legacy-documents", DocumentMarks::kFirstRelease, config.marks,
                "Read and mark text as release 0.1.0 did, as its runs do on a resume");
  table.stored.add("--data-cache-path", "DIR", config.cache_folder,
                   "Keep tokens and the samples' order here (default, in training: under --save)");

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
  table.stored.add("--messages-key", "KEY", rules.messages_key,
                   "Or the field that holds a whole chat, if there are several");
  table.stored.add("--ignore-fields", "NAME", rules.ignored_fields,
                   "Read rows and messages as if they lacked these");
  table.stored.add("--train-on-prompt", rules.train_on_prompt, "Count the prompts in the loss too");
  table.stored.add(
      "--chat-template", "NAME", rules.chat_template,
      "chatml, llama2, llama3, mistral, a Jinja file, a model's folder, or none (default the "
      "tokenizer's)");
  table.stored.add("--chat-template-kwargs", "JSON", rules.template_variables,
                   "Variables for the template, where a row does not set them");
  table.stored.add("--chat-template-date", "DATE", rules.template_date,
                   "The date that the template is told (default the day that the run began)");
  table.stored.add_choice<std::optional<Holdout>, Holdout>(
      "--holdout", rules.holdout, {{"spread", Holdout::kSpread}, {"tail", Holdout::kTail}},
      "Which rows of each file --split holds out (default spread)");
  table.stored.add_choice<LongExamples, LongExamples>(
      "--long-examples", rules.long_examples,
      {{"skip", LongExamples::kSkip}, {"truncate", LongExamples::kTruncate}},
      "What becomes of one that no row can hold (default skip)");
  table.stored.add("--examples-version", rules.version, {1, ExampleRules::kVersion}, "");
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
