// Megatron's and DeepSpeed's flags for parallelism.
#pragma once

#include "comm/layout.h"
#include "config/flags/table.h"
#include "model/spec.h"

namespace megalith {

struct LayoutFlags {
  int64_t tensor = 1, pipeline = 1, context = 1, expert = 1;
  std::optional<int64_t> expert_tensor;
  std::optional<int64_t> blocks_per_chunk, chunks_per_stage, first_stage_blocks, last_stage_blocks;
  bool sequence_parallel = false, overlap = false;
  std::optional<int64_t> zero_stage;
  bool distributed_optimizer = false, offload_optimizer = false, offload_weights = false;

  bool operator==(const LayoutFlags&) const = default;
};

// Adds the group "Parallelism".
void add_layout_flags(FlagTable& table, LayoutFlags& flags);

// Whether so many tensor ranks can split the model.
bool splits_evenly(const ModelSpec& spec, int64_t tensor_ranks);

// Refuses an invalid layout and suggests the nearest valid one. Flags that other flags make
// redundant are added to `without_effect`.
Layout make_layout(const LayoutFlags& flags, const ModelSpec& spec, int64_t sequence_length,
                   int ranks, Values& without_effect);

// "4 ranks: tensor 2 x data 2, ZeRO 1", for the log.
std::string describe(const Layout& layout, int64_t blocks);

// The error for a layout or a batch that cannot work.
[[noreturn]] void refuse_layout(const std::string& message);

}  // namespace megalith
