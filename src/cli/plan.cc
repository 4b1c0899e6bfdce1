#include <nlohmann/json.hpp>
#include <numeric>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "plan/report.h"
#include "train/job/micro_batch.h"

namespace megalith {
namespace {

constexpr int64_t kMostRanks = 1 << 20;

class PlanCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    table.begin_group("Plan");
    table.add("--world-size", ranks_, {1, kMostRanks},
              "Ranks to plan for (default those that the launch flags or the layout ask for)");
    table.add_custom(
        "--device-memory", Flag::Arity::kOne, "SIZE",
        "List the layouts that fit in this much, such as 80GiB",
        [this](const Values& values) { device_bytes_ = byte_value("--device-memory", values[0]); });
    std::vector<std::pair<std::string, const GpuModel*>> models;
    for (const GpuModel& model : kGpuModels)
      models.emplace_back(join(words_of(model.name), "-"), &model);
    table.add_choice("--gpu", gpu_, models,
                     "Find the fastest layout on these, and estimate its speed");
    table.add("--gpus-per-node", gpus_per_node_, {1, 1024}, "(default --nproc-per-node, or 8)");
    table.add(
        "--internode-bandwidth", internode_, {0.01, 1e6},
        "A node's network in Gb/s, all ports together (default what is usual: 400 for each H100)");
    table.add("--intranode-bandwidth", intranode_, {0.01, 1e6},
              "Between two GPUs of a node in GB/s, each way (default the card's NVLink or PCIe)");
    add_train_flags(table, config_);
  }

  int run(const Settings& given) override {
    const int ranks =
        ranks_ ? int(*ranks_) : ranks_asked_for(parse_run_config(resolve(given, 0).settings));
    const Settings resolved = resolve(given, ranks).settings;
    config_ = parse_run_config(resolved);
    if (gpu_ && config_.common.device == Device::kCpu)
      refuse("--gpu contradicts --device cpu; keep one");
    if (gpu_ && !gpu_->has_fp8 && config_.fp8.gradient_type)
      refuse("the {} has no FP8; add --fp8-format none", gpu_->name);
    if (gpu_ && !device_bytes_) device_bytes_ = int64_t(gpu_->gibibytes * 0x1p30);
    // If no layout was given, the best is shown. The default layout might not even divide the
    // batch.
    const bool chooses =
        device_bytes_ && config_.layout == LayoutFlags() && !given.contains("--deepspeed");
    Settings settings = given;
    for (const char* flag : {"--global-batch-size", "--micro-batch-size"}) {
      if (chooses && resolved.contains(flag)) settings[flag] = resolved.at(flag);
    }
    DryWorld world({0, chooses ? 1 : ranks});
    const Job job(settings, world, Job::Purpose::kPlan);
    Recipe recipe = job.recipe;
    const MemoryPlanInput plan_input = job.plan_input().with(recipe);  // Follows changes to it.

    Target target{.bytes = device_bytes_.value_or(INT64_MAX), .cluster = cluster()};
    if (config_.common.device != Device::kCpu) target.gpu = config_.common.gpu;
    std::optional<Fit> fit;
    if (device_bytes_) {
      fit = {*device_bytes_};
      if (gpu_) fit->cluster = target.cluster;
      // A batch size that every layout can divide. Fine-tuning chooses its own.
      if (!config_.global_batch && !job.resumes() && !given.contains("--neox-config")) {
        recipe.batch.full =
            job.settings.contains("--global-batch-size")
                ? round_up(recipe.batch.full,
                           std::lcm(int64_t{ranks}, recipe.rollouts ? recipe.rollouts->group : 1))
                : recipe.micro_batch * ranks;
        // The run's length is in steps, or else the number of steps follows the batch.
        if (job.config.length.iterations) recipe.samples = recipe.iterations * recipe.batch.full;
        recipe.iterations = std::max<int64_t>(
            1, std::min(recipe.iterations, recipe.batch.steps_for(recipe.samples)));
      }
      Search search{.ranks = ranks,
                    .target = target,
                    .may_lower_micro_batch = !config_.micro_batch,
                    .tries_micro_batches = gpu_ != nullptr,
                    .states_global_batch = !given.contains("--global-batch-size")};
      if (target.gpu && leaves_micro_batch_open(job)) {
        search.micro_batch_on = [&](const MemoryPlanInput& candidate, int rank) {
          return fitting_micro_batch(job, candidate, rank, target.bytes);
        };
      }
      fit->candidates = search_layouts(plan_input, search);
      if (given.contains("--deepspeed"))
        info("under --deepspeed, a layout's ZeRO stage goes in the JSON");
      if (chooses && fit->candidates.empty()) {
        refuse_layout(fmt::format(
            "no layout of {} ranks can share --global-batch-size {} in micro-batches of {}; use "
            "--global-batch-size {}",
            ranks, recipe.batch.full, recipe.micro_batch,
            round_up(recipe.batch.full, recipe.micro_batch * ranks)));
      }
      if (!fit->candidates.empty() && fit->candidates[0].fits)
        fit->command = command_for(given, fit->candidates[0], target.cluster);
      recipe = chooses ? fit->candidates[0].recipe : job.recipe;
      if (!chooses) recipe.micro_batch = micro_batch_of_run(plan_input, search);
    }
    const Plan plan = make_plan(plan_input, target);
    print_result(config_.common.json ? dump_json(plan_json(job, plan, fit)) + "\n"
                                     : plan_text(job, plan, fit));
    return 0;
  }

 private:
  // Without --gpu, layouts are ranked as on H100s.
  Cluster cluster() const {
    Cluster cluster{gpu_ ? *gpu_ : *std::ranges::find(kGpuModels, "H100", &GpuModel::name),
                    int(gpus_per_node_.value_or(config_.launch.ranks_per_node.value_or(8)))};
    cluster.gpu.link_bandwidth = intranode_.value_or(cluster.gpu.link_bandwidth);
    cluster.node_bandwidth =
        1e9 / 8 * internode_.value_or(cluster.gpu.usual_network * cluster.gpus_per_node);
    return cluster;
  }

  // The job's own flags, with the candidate's in place of any that they replace.
  std::string command_for(const Settings& given, const Candidate& best,
                          const Cluster& cluster) const {
    const int ranks = best.recipe.layout.ranks();
    int on_a_node = std::min(ranks, cluster.gpus_per_node);
    while (ranks % on_a_node != 0) --on_a_node;
    Values own = words_of(fmt::format("{} --nproc-per-node {}", best.flags, on_a_node));
    const int nodes = ranks / on_a_node;
    const int64_t fewest = config_.launch.fewest_nodes.value_or(nodes);
    if (nodes > 1) {
      own.insert(own.end(), {"--nnodes", fewest < nodes ? fmt::format("{}:{}", fewest, nodes)
                                                        : std::to_string(nodes)});
    }
    const Values left_out = words_of(
        "--world-size --device-memory --gpu --gpus-per-node --internode-bandwidth "
        "--intranode-bandwidth --json --nnodes");
    std::string line = "megalith train";
    for (const auto& [flag, values] : given) {
      if (std::ranges::count(own, flag) + std::ranges::count(left_out, flag) > 0) continue;
      for (size_t i = 0; (flag == "--reward") && i + 1 < values.size(); ++i)
        line += " " + spelt(flag, {values[i]});
      line += " " + spelt(flag, flag == "--reward" ? Values{values.back()} : values);
    }
    return line + " " + join(own, " ");
  }

  RunConfig config_;
  const GpuModel* gpu_ = nullptr;
  std::optional<double> internode_, intranode_;
  std::optional<int64_t> ranks_, device_bytes_, gpus_per_node_;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace megalith
