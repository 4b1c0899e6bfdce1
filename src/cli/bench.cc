#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "comm/benchmark.h"
#include "comm/mesh.h"
#include "config/flags/layout.h"
#include "io/json.h"
#include "launch/ranks.h"
#include "launch/role.h"

namespace megalith {
namespace {

class BenchCommand final : public Command {
 public:
  Values take_words(Values words) override {
    const auto kind = std::ranges::find(words, "collectives");
    if (kind != words.end()) {
      words.erase(kind);
    } else if (!asks_for_help(words)) {
      refuse("say what to measure: `megalith bench collectives`");
    }
    return words;
  }

  void declare(FlagTable& table) override {
    using enum TrialKind;
    using enum DType;
    silence_other_ranks();
    table.begin_group("Sizes and repeats, as in nccl-tests");
    const auto add_size = [&](const char* name, const char* letter, int64_t& target,
                              const char* help) {
      const auto apply = [name, &target](const Values& values) {
        target = parse_integer(values[0]) ? integer_value(name, values[0], kPositive)
                                          : byte_value(name, values[0]);
      };
      table.add_custom(name, Flag::Arity::kOne, "SIZE", help, apply).alias(letter);
    };
    add_size("--minbytes", "-b", least_, "The smallest buffer (default 32M)");
    add_size("--maxbytes", "-e", most_, "The largest (default 32M)");
    add_size("--stepbytes", "-i", step_, "What is added to each (default 1M)");
    table.add("--stepfactor", factor_, {1, 1024}, "Or what it is multiplied by").alias("-f");
    table.add("--iters", trial_.iterations, kSize, "Calls that are timed").alias("-n");
    table.add("--warmup_iters", trial_.warm_ups, {0, kSize.most}, "Calls before those").alias("-w");
    table.add("--check", trial_.checks, {0, kSize.most}, "Calls whose results are checked")
        .alias("-c");
    table
        .add_choice<DType, DType>("--datatype", trial_.type,
                                  {{"float", kF32}, {"bfloat16", kBF16}, {"half", kF16}},
                                  "(default float)")
        .alias("-d");
    table.add("--ngpus", gpus_, {1, 1}, "A rank has one GPU; use --nproc-per-node for more")
        .alias("-g");
    table.add("--nthreads", gpus_, {1, 1}, "Likewise").alias("-t");
    table.add_choice<bool, bool>("--op", sums_, {{"sum", true}}, "Training only sums").alias("-o");

    table.begin_group("What to measure");
    table.add_choice<std::optional<TrialKind>, TrialKind>(
        "--collective", pattern_,
        {{"all_reduce", kAllReduce},
         {"all_gather", kAllGather},
         {"reduce_scatter", kReduceScatter},
         {"sendrecv", kSendReceive}},
        "(default those that training uses in each group)");
    table.add("--tensor-model-parallel-size", layout_.tensor, {1, 1 << 12},
              "The groups are those of this layout");
    table.add("--pipeline-model-parallel-size", layout_.pipeline, {1, 1 << 12}, "and this");
    table.add("--pairs", pairs_, "Test every two hosts at the largest size, and name the slowest");
    add_node_flags(table, launch_);
    add_rank_flags(table, launch_);
    add_common_flags(table, common_);
  }

  int run(const Settings& given) override {
    if (!given.contains("--maxbytes")) most_ = std::max(most_, least_);
    if (!given.contains("--minbytes")) least_ = std::min(most_, least_);
    if (least_ > most_) refuse("-b {} is above -e {}; swap them", least_, most_);
    return launch_ranks(launch_, common_, [&](World& world, Backend& device) {
      if (world.size() == 1)
        refuse("one rank has nobody to talk to; add --nproc-per-node 2, or use a launcher");
      Benchmark benchmark(device, most_);
      pairs_ ? measure_pairs(benchmark, world, device) : measure_groups(benchmark, world, device);
      if (common_.json) print_result(dump_json(json_) + "\n");
      if (wrong_ == 0) return 0;
      throw SharedError(
          Error(Status::kFailed, cause::kFabricError,
                fmt::format("{} values arrived wrong; --pairs shows between which hosts",
                            human_count(wrong_))));
    });
  }

 private:
  void print(const std::string& line) const {
    if (!common_.json) print_result(line + "\n");
  }

  void measure_groups(Benchmark& benchmark, World& world, Backend& device) {
    using enum TrialKind;
    const int64_t copy = layout_.tensor * layout_.pipeline;
    if (world.size() % copy != 0)
      refuse_layout(
          fmt::format("tensor {} x pipeline {} does not divide {} ranks; change one of them",
                      layout_.tensor, layout_.pipeline, world.size()));
    const Mesh mesh({int(layout_.tensor), int(world.size() / copy), int(layout_.pipeline)}, world,
                    device);
    for (const auto& [name, group] : {std::pair("tensor", &mesh.tensor()),
                                      {"data", &mesh.replicas()},
                                      {"pipeline", &mesh.pipeline()}}) {
      for (const TrialKind pattern : {kAllReduce, kAllGather, kReduceScatter, kSendReceive}) {
        const bool is_used = (pattern == kSendReceive) == (group == &mesh.pipeline());
        if (group->size() == 1 || !(pattern_ ? pattern == pattern_ : is_used)) continue;
        trial_.pattern = pattern;
        sweep(benchmark, name, *group, world);
      }
    }
  }

  // All the groups of a kind run at once, as they do in training.
  void sweep(Benchmark& benchmark, const std::string& name, Group& group, World& world) {
    const char* const collective = kPatternNames[int(trial_.pattern)];
    const bool sums =
        trial_.pattern == TrialKind::kAllReduce || trial_.pattern == TrialKind::kReduceScatter;
    const char* const type = trial_.type == DType::kF32   ? "float"
                             : trial_.type == DType::kF16 ? "half"
                                                          : "bfloat16";
    print(fmt::format("#\n# {} in {} of {} ranks\n#\n#{:>73}{:>30}", collective,
                      count_of(world.size() / group.size(), name + " group"), group.size(),
                      "out-of-place", "in-place"));
    print(fmt::format("#{:>11}{:>14}{:>10}{:>8}{:>8}{:>9}{:>8}{:>8}{:>8}{:>9}{:>8}{:>8}{:>8}",
                      "size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong",
                      "time", "algbw", "busbw", "#wrong"));
    print(fmt::format("#{:>11}{:>14}{:>35}{:>8}{:>8}{:>17}{:>8}{:>8}", "(B)", "(elements)", "(us)",
                      "(GB/s)", "(GB/s)", "(us)", "(GB/s)", "(GB/s)"));
    double total = 0, count = 0;
    const int64_t wrong_before = wrong_;
    for (trial_.bytes = least_; trial_.bytes <= most_;
         trial_.bytes = factor_ > 1 ? trial_.bytes * factor_ : trial_.bytes + step_) {
      Json row = {
          {"group", name}, {"ranks", group.size()}, {"collective", collective}, {"type", type}};
      std::string cells;
      Timing timing;
      for (const bool in_place : {false, true}) {
        trial_.in_place = in_place;
        timing = average_over_ranks(benchmark.run(trial_, group), world);
        cells += fmt::format(" {:8.1f} {:7.2f} {:7.2f} {:>7}", timing.seconds * 1e6,
                             timing.bandwidth(), timing.bus_bandwidth(),
                             trial_.checks > 0 ? std::to_string(timing.wrong) : "N/A");
        row[in_place ? "in_place" : "out_of_place"] = fields_of(timing);
        total += timing.bus_bandwidth(), count += 1, wrong_ += timing.wrong;
      }
      row["size"] = timing.bytes, row["count"] = timing.count;
      json_["results"].push_back(row);
      print(fmt::format("{:12}{:14}{:>10}{:>8}{:8}{}", timing.bytes, timing.count, type,
                        sums ? "sum" : "none", -1, cells));
    }
    print(fmt::format("# Out of bounds values : {} {}\n# Avg bus bandwidth    : {:.6g}",
                      wrong_ - wrong_before,
                      trial_.checks == 0       ? "not checked"
                      : wrong_ == wrong_before ? "OK"
                                               : "FAILED",
                      total / count));
  }

  void measure_pairs(Benchmark& benchmark, World& world, Backend& device) {
    constexpr size_t kMostShown = 20;
    trial_.pattern = TrialKind::kSendReceive, trial_.bytes = std::max(most_, size_of(trial_.type));
    const std::vector<HostPair> pairs = time_pairs(trial_, benchmark, world, device, node_name());
    print(fmt::format("# sendrecv of {}, the slowest first\n#{:>9}{:>8}  pair",
                      human_bytes(trial_.bytes), "GB/s", "#wrong"));
    for (size_t shown = 0; const auto& [first, second, timing] : pairs) {
      Json row = fields_of(timing);
      row["hosts"] = {first, second};
      json_["pairs"].push_back(row);
      wrong_ += timing.wrong;
      if (++shown <= kMostShown || timing.wrong > 0)
        print(fmt::format("{:10.3f}{:8}  {} and {}", timing.bandwidth(), timing.wrong,
                          on_one_line(first), on_one_line(second)));
    }
    print(fmt::format("# Slowest pair: {} and {}, at {:.3g} GB/s; the median of {} is {:.3g} GB/s",
                      on_one_line(pairs[0].first), on_one_line(pairs[0].second),
                      pairs[0].timing.bandwidth(), count_of(std::ssize(pairs), "pair"),
                      pairs[pairs.size() / 2].timing.bandwidth()));
  }

  static Json fields_of(const Timing& timing) {
    return {{"seconds", timing.seconds},
            {"algbw", timing.bandwidth()},
            {"busbw", timing.bus_bandwidth()},
            {"wrong", timing.wrong}};
  }

  LaunchConfig launch_;
  CommonConfig common_;
  LayoutFlags layout_;
  Trial trial_;
  std::optional<TrialKind> pattern_;
  int64_t least_ = 32 << 20, most_ = 32 << 20, step_ = 1 << 20, factor_ = 1, gpus_ = 1, wrong_ = 0;
  bool sums_ = true, pairs_ = false;
  Json json_;
};

}  // namespace

std::unique_ptr<Command> make_bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace megalith
