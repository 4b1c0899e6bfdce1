#include "config/common_flags.h"

namespace megalith {

void add_common_flags(FlagTable& table, CommonConfig& config) {
  table.begin_group("Machine and output");
  table.add_choice<Device, Device>(
      "--device", config.device,
      {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
      "Where to compute (default auto)");
  table.add("--threads", config.threads, kPositive,
            "CPU threads (default: OMP_NUM_THREADS, else all granted cores)");
  table.add("--json", config.json, "Print the result as JSON");
}

void add_tokenizer_flags(FlagTable& table, TokenizerConfig& config) {
  table.begin_group("Tokenizer");
  table.add("--tokenizer-type", "TYPE", config.type,
            "bytes, or Megatron's name for the kind (default: told from the files)");
  table.add("--tokenizer-model", "PATH", config.model,
            "A tokenizer.json, a SentencePiece model, a folder or a Hugging Face name");
  table.add("--vocab-file", "FILE", config.vocab_file, "GPT-2's vocab.json");
  table.add("--merge-file", "FILE", config.merge_file, "GPT-2's merges.txt");
}

}  // namespace megalith
