#include "config/flags/layout.h"

#include <numeric>

#include "base/strings.h"
#include "model/linears.h"

namespace megalith {
namespace {

constexpr std::string_view kTensor = "--tensor-model-parallel-size";
constexpr std::string_view kPipeline = "--pipeline-model-parallel-size";
constexpr std::string_view kContext = "--context-parallel-size";
constexpr std::string_view kExpert = "--expert-model-parallel-size";
constexpr std::string_view kChunk = "--num-layers-per-virtual-pipeline-stage";
constexpr std::string_view kEnds =
    "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers";

// The sizes nearest to those asked for that suit both the model and the ranks, as flags.
std::string nearest_sizes(const LayoutFlags& flags, const ModelSpec& spec, int ranks) {
  std::pair<int, int> best{1, 1};
  const auto distance = [&](std::pair<int, int> sizes) {
    return std::abs(std::log(sizes.first / double(flags.tensor))) +
           std::abs(std::log(sizes.second / double(flags.pipeline)));
  };
  for (int tensor = 1; tensor <= std::min<int64_t>(ranks, spec.heads().query); ++tensor) {
    if (!splits_evenly(spec, tensor)) continue;
    for (int stages = 1; stages <= std::min<int64_t>(spec.layers(), ranks / tensor); ++stages) {
      const bool fits = ranks % (tensor * stages) == 0;
      if (fits && distance({tensor, stages}) < distance(best) - 1e-9) best = {tensor, stages};
    }
  }
  return fmt::format("{} {} {} {}", kTensor, best.first, kPipeline, best.second);
}

// The largest size up to `most` that `works`, or else 1.
int64_t largest_size(int64_t most, const std::function<bool(int64_t)>& works) {
  while (most > 1 && !works(most)) --most;
  return most;
}

void check_context(const LayoutFlags& flags, const ModelSpec& spec, int64_t sequence_length) {
  const auto why_not = [&](int64_t size) { return why_not_split_heads(spec, flags.tensor * size); };
  if (const std::string why = why_not(flags.context); !why.empty()) {
    refuse_layout(fmt::format(
        "{} {}{} {}; use {} {}", kContext, flags.context,
        flags.tensor > 1 ? fmt::format(" times {} {}", kTensor, flags.tensor) : "", why, kContext,
        largest_size(flags.context, [&](int64_t size) { return why_not(size).empty(); })));
  }
  if (sequence_length % flags.context == 0) return;
  refuse_layout(fmt::format("{} {} does not divide --seq-length {}; use --seq-length {}", kContext,
                            flags.context, sequence_length,
                            std::max<int64_t>(1, sequence_length / flags.context) * flags.context));
}

// Our tensor ranks always divide each expert. If Megatron's do not, fewer expert ranks give each
// rank the share of the experts' weights that it would have there.
int expert_ranks(const LayoutFlags& flags, const ModelSpec& spec, int replicas,
                 Values& without_effect) {
  if (!spec.first_experts()) {
    if (flags.expert > 1) without_effect.push_back(fmt::format("{} (without experts)", kExpert));
    return 1;
  }
  const int64_t holders = flags.expert * flags.expert_tensor.value_or(flags.tensor);
  const int64_t size = holders / std::gcd(holders, flags.tensor),
                count = spec.first_experts().value().count;
  const int64_t most = std::gcd(count, replicas);
  if (most % size == 0) return int(size);
  if (flags.expert_tensor > flags.tensor)
    refuse_layout(
        fmt::format("--expert-tensor-parallel-size {} is above the {} that divide each expert "
                    "here; leave it out",
                    *flags.expert_tensor, count_of(flags.tensor, "tensor rank")));
  refuse_layout(fmt::format(
      "{} expert ranks ({} {}{}) must divide the {} experts, and the {} data and context ranks; "
      "{}use {} {}",
      size, kExpert, flags.expert,
      size == flags.expert ? "" : ", with this --expert-tensor-parallel-size", count, replicas,
      count % size == 0
          ? fmt::format(
                "start {} ranks (--nproc-per-node; for plan, --world-size), or ",
                flags.tensor * flags.pipeline * round_up(replicas, std::lcm(size, flags.context)))
          : "",
      kExpert, largest_size(size, [&](int64_t other) { return most % other == 0; })));
}

void check_sizes(const LayoutFlags& flags, const ModelSpec& spec, int ranks) {
  const auto nearest = [&] {
    const bool keeps_context = ranks % flags.context == 0;
    return nearest_sizes(flags, spec, keeps_context ? ranks / int(flags.context) : ranks) +
           (keeps_context ? "" : fmt::format(" {} 1", kContext));
  };
  if (const std::string why = why_not_split(spec, flags.tensor); !why.empty())
    refuse_layout(fmt::format("{} {} {}; the nearest that works is {}", kTensor, flags.tensor, why,
                              nearest()));
  if (flags.pipeline > spec.layers()) {
    refuse_layout(fmt::format("{} {} is more than the {} layers; the nearest that works is {}",
                              kPipeline, flags.pipeline, spec.layers(), nearest()));
  }
  if (const int64_t copy = flags.tensor * flags.pipeline * flags.context; ranks % copy != 0) {
    refuse_layout(fmt::format(
        "one copy of the model takes {} ranks ({} {} x {} {}{}), and the job has {}; start {} "
        "(--nproc-per-node; for plan, --world-size), or use {}",
        copy, kTensor, flags.tensor, kPipeline, flags.pipeline,
        flags.context > 1 ? fmt::format(" x {} {}", kContext, flags.context) : "", ranks,
        round_up(ranks, copy), nearest()));
  }
}

// Splits `blocks` into `count` parts. The remainder goes to the middle parts, since the first and
// last hold the embeddings.
std::vector<int64_t> split_blocks(int64_t blocks, int64_t count) {
  std::vector<int64_t> parts(count, blocks / count);
  const int64_t odd = blocks % count;
  for (int64_t i = 0; i < odd; ++i) ++parts[(count - odd) / 2 + i];
  return parts;
}

std::vector<int64_t> blocks_of_chunks(const LayoutFlags& flags, int64_t layers) {
  const std::optional<int64_t> first = flags.first_stage_blocks, last = flags.last_stage_blocks;
  if (flags.blocks_per_chunk || flags.chunks_per_stage) {
    if (first || last) {
      refuse_layout(fmt::format("{} excludes {}; keep one or the other", kChunk, kEnds));
    }
    const int64_t rounds =
        std::min(flags.blocks_per_chunk ? ceil_div(layers, flags.pipeline * *flags.blocks_per_chunk)
                                        : flags.chunks_per_stage.value_or(1),
                 layers / flags.pipeline);
    return split_blocks(layers, rounds * flags.pipeline);
  }
  const int64_t others = flags.pipeline - first.has_value() - last.has_value();
  const int64_t left = layers - first.value_or(0) - last.value_or(0);
  if (others == 0 ? left != 0 : left < others) {
    refuse_layout(fmt::format(
        "{} leave {} of the {} layers for the {} other stages; make that {}, or leave them out",
        kEnds, left, layers, others, others == 0 ? "0" : fmt::format("at least {}", others)));
  }
  std::vector<int64_t> blocks = others > 0 ? split_blocks(left, others) : std::vector<int64_t>();
  if (first) blocks.insert(blocks.begin(), *first);
  if (last) blocks.push_back(*last);
  return blocks;
}

int zero_stage(const LayoutFlags& flags) {
  const int64_t stage = flags.zero_stage.value_or(flags.distributed_optimizer ? 1 : 0);
  if (flags.distributed_optimizer && stage == 0) {
    refuse_layout("--use-distributed-optimizer is --zero-stage 1, and --zero-stage is 0; keep one");
  }
  if (flags.offload_weights && stage != 3) {
    refuse_layout(fmt::format(
        "--offload-param keeps no whole weights on the device, and ZeRO stage {} needs them there; "
        "use --zero-stage 3",
        stage));
  }
  return int(stage);
}

}  // namespace

void refuse_layout(const std::string& message) {
  throw Error(Status::kRefused, cause::kBadParallelConfig, message);
}

void add_layout_flags(FlagTable& table, LayoutFlags& flags) {
  constexpr Range kRanks{.least = 1, .most = 1 << 12}, kBlocks{.least = 0, .most = 1 << 12};
  table.begin_group("Parallelism");
  table.unstored.add(std::string(kTensor), flags.tensor, kRanks, "Ranks that split each product");
  table.unstored.add("--sequence-parallel", flags.sequence_parallel,
                     "They also split the tokens between the products");
  table.unstored.add("--tp-comm-overlap", flags.overlap,
                     "Their collectives run beside those products");
  table.unstored.add(std::string(kPipeline), flags.pipeline, kRanks,
                     "Stages that split the layers");
  table.unstored.add(std::string(kChunk), flags.blocks_per_chunk, kSize,
                     "Interleave the stages, in chunks of this many layers");
  table.unstored.add("--num-virtual-stages-per-pipeline-rank", flags.chunks_per_stage, kSize,
                     "Or in this many chunks each");
  table.unstored.add("--decoder-first-pipeline-num-layers", flags.first_stage_blocks, kBlocks,
                     "Layers on the first stage (default its share)");
  table.unstored.add("--decoder-last-pipeline-num-layers", flags.last_stage_blocks, kBlocks,
                     "Layers on the last");
  table.unstored.add(std::string(kContext), flags.context, kRanks, "Ranks that split each sequence")
      .alias("--ds-sequence-parallel-size");
  table.unstored
      .add(std::string(kExpert), flags.expert, kRanks,
           "Data and context ranks that split the experts")
      .alias("--moe-expert-parallel-size");
  table.unstored.add("--expert-tensor-parallel-size", flags.expert_tensor, kRanks,
                     "Megatron's ranks for one expert (default the tensor ranks)");
  table.unstored.add(
      "--zero-stage", flags.zero_stage, {0, 3},
      "Data ranks split 1 the optimizer's state, 2 the gradients too, 3 the weights too");
  table.unstored.add("--use-distributed-optimizer", flags.distributed_optimizer,
                     "The same as --zero-stage 1");
  table.unstored
      .add("--offload-optimizer", flags.offload_optimizer,
           "Keep the optimizer's state in host memory, and step it on the CPU")
      .alias("--optimizer-cpu-offload");
  table.unstored.add("--offload-param", flags.offload_weights,
                     "Keep the weights there; with --zero-stage 3");
}

bool splits_evenly(const ModelSpec& spec, int64_t tensor_ranks) {
  return why_not_split(spec, tensor_ranks).empty();
}

Layout make_layout(const LayoutFlags& flags, const ModelSpec& spec, int64_t sequence_length,
                   int ranks, Values& without_effect) {
  check_sizes(flags, spec, ranks);
  check_context(flags, spec, sequence_length);
  const int replicas = int(ranks / (flags.tensor * flags.pipeline));
  const auto effective = [&](bool given, std::string_view flag, int64_t size, const char* where) {
    if (given && size == 1) without_effect.push_back(fmt::format("{} (with one {})", flag, where));
    return given && size > 1;
  };
  Layout layout{
      .tensor = int(flags.tensor),
      .data = replicas / int(flags.context),
      .pipeline = int(flags.pipeline),
      .context = int(flags.context),
      .expert = expert_ranks(flags, spec, replicas, without_effect),
      .sequence_parallel =
          effective(flags.sequence_parallel, "--sequence-parallel", flags.tensor, "tensor rank"),
      .overlap = effective(flags.overlap, "--tp-comm-overlap", flags.tensor, "tensor rank"),
      .zero_stage = zero_stage(flags),
      .offload_optimizer = flags.offload_optimizer,
      .offload_weights = flags.offload_weights};
  if (const int parts = layout.tensor * layout.context;
      (layout.sequence_parallel || layout.overlap) && sequence_length % parts != 0) {
    const char* flag = layout.sequence_parallel ? "--sequence-parallel" : "--tp-comm-overlap";
    refuse_layout(fmt::format(
        "{} divides --seq-length {} among {} tensor {}ranks; use --seq-length {}, or leave it out",
        flag, sequence_length, parts, layout.context > 1 ? "and context " : "",
        std::max<int64_t>(1, sequence_length / parts) * parts));
  }

  if (!layout.offload_optimizer && !layout.offload_weights) {
    effective(layout.zero_stage > 0, fmt::format("ZeRO stage {}", layout.zero_stage), replicas,
              "data rank");
  }
  effective(flags.blocks_per_chunk || flags.chunks_per_stage, kChunk, flags.pipeline, "stage");
  effective(flags.first_stage_blocks || flags.last_stage_blocks, kEnds, flags.pipeline, "stage");
  if (layout.pipeline == 1) return layout;
  int unit = 1;  // After the embedding.
  for (const int64_t blocks : blocks_of_chunks(flags, spec.layers())) {
    layout.split_points.push_back(unit += int(blocks));
  }
  layout.split_points.pop_back();
  return layout;
}

std::string describe(const Layout& layout, int64_t blocks) {
  Values parts{fmt::format("{} rank{}: tensor {} x pipeline {} x data {}", layout.ranks(),
                           layout.ranks() == 1 ? "" : "s", layout.tensor, layout.pipeline,
                           layout.data)};
  if (layout.context > 1) parts[0] += fmt::format(" x context {}", layout.context);
  if (layout.expert > 1) parts.push_back(fmt::format("experts over {} ranks", layout.expert));
  if (layout.pipeline > 1) {
    Values sizes;
    for (int chunk = 0; chunk < layout.chunks(); ++chunk) {
      const Span units = layout.units_of(chunk, int(blocks) + 2);
      sizes.push_back(std::to_string(std::max<int64_t>(0, units.within({1, blocks + 1}).size())));
    }
    const bool even = std::ranges::count(sizes, sizes[0]) == layout.chunks();
    parts.push_back(fmt::format(
        "layers {}{}", even ? fmt::format("{} x {}", sizes.size(), sizes[0]) : join(sizes, " + "),
        layout.chunks() > layout.pipeline ? " interleaved" : ""));
  }
  if (layout.sequence_parallel) parts.emplace_back("sequence parallel");
  if (layout.overlap) parts.emplace_back("overlapped products");
  if (layout.zero_stage > 0) parts.push_back(fmt::format("ZeRO {}", layout.zero_stage));
  if (layout.offload_optimizer) parts.emplace_back("optimizer offloaded");
  if (layout.offload_weights) parts.emplace_back("weights offloaded");
  return join(parts, ", ");
}

}  // namespace megalith
