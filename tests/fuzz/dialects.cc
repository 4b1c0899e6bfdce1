#include "config/flags/experts.h"
#include "fuzz/targets.h"
#include "train/job/job.h"

namespace megalith::fuzz {

// DeepSpeed's JSON, or else GPT-NeoX's YAML, as far as --print-config takes it.
void dialects(std::string_view input) {
  const fs::path folder = folder_of(input, {"ds.json", "neox.yml"});
  Settings given{{"--vocab-size", {"256"}}, {"--mock-data", {}}};
  if (fs::exists(folder / "ds.json")) {
    given["--deepspeed_config"] = {folder / "ds.json"};
    if (input.size() % 4 == 0) given["--deepspeed"];  // Under which Megatron's flags count.
  } else {
    given["--neox-config"] = {folder / "neox.yml"};
  }
  DryWorld world({0, 2});
  const Job job(given, world, Job::Purpose::kPrint);
}

void expert_layers(std::string_view input) {
  constexpr int64_t kLayers = 6;
  MEGALITH_CHECK(std::ssize(parse_expert_layers(input, kLayers)) == kLayers);
}

}  // namespace megalith::fuzz
