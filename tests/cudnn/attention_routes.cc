// Asks the real cuDNN, with no GPU, for the plans that jobs would make on a card. The operations
// are those of the program's own dry run, and go through its own router.
//
//   attention_routes REQUEST
//
// REQUEST is JSON: {"sm", "properties", "jobs": {name: {...}}}. A job has its "flags",
// "ranks" and "spare_bytes", and says whether it "generates".
#include <cstdio>
#include <nlohmann/json.hpp>

#include "backend/cuda/attention/router.h"
#include "backend/cuda/nvidia/cudnn.h"
#include "model/cache/decoder.h"
#include "train/job/job.h"

namespace megalith {
namespace {

// Sixteen sequences at once, in a cache that fills what is spare.
void dry_run_generation(const Job& job, int64_t spare_bytes, Workspace& dry) {
  const int64_t positions = job.recipe.sequence_length;
  const Model model(job.model.spec, {.type = job.recipe.type, .positions = positions}, dry);
  Decoder(model, {.slots = 16, .positions = positions, .bytes = spare_bytes}).dry_run();
}

Json routes_of(const Json& request, const Json& wanted) {
  DryWorld world({0, wanted.at("ranks")});
  const Job job(wanted.at("flags").get<Settings>(), world, Job::Purpose::kPlan);
  const int64_t spare_bytes = wanted.at("spare_bytes");
  Workspace dry;
  if (wanted.at("generates")) {
    dry_run_generation(job, spare_bytes, dry);
  } else {
    dry_run(job.plan_input(), 0, dry);
  }

  cuda::AttentionRouter router(
      job.config.common.gpu,
      cuda::open_cudnn_without_device(request.at("sm"), request.at("properties").dump()));
  router.choose_for_job(dry.noted(), spare_bytes);
  std::set<std::string> routes;
  int64_t bytes = 0;
  const auto note = [&](const auto& op) {
    if constexpr (requires { router.route(op); }) {
      const cuda::Route route = router.route(op);
      routes.insert(route.describe());
      bytes = std::max(bytes, route.bytes);
    }
  };
  const auto grouped =
      cuda::open_grouped_gemms_without_device(request.at("sm"), request.at("properties").dump());
  std::set<std::string> on_device;  // The experts' matmuls for which the host need not wait.
  for (const Op& op : dry.noted()) {
    std::visit(note, op);
    const auto* matmul = std::get_if<op::GroupedMatMul>(&op);
    const auto graph = matmul ? cuda::describe_grouped(*matmul) : std::nullopt;
    if (graph && !grouped->plan(*graph).refusal &&
        grouped->plan(*graph).workspace_bytes <= kGemmWorkspaceBytes)
      on_device.insert(graph->transposes_weights ? "output" : "input gradient");
  }
  return {{"cudnn", router.cudnn().gpu().cudnn},
          {"routes", routes},
          {"grouped", on_device},
          {"bytes", bytes},
          {"why_unrepeatable", router.why_unrepeatable()}};
}

}  // namespace
}  // namespace megalith

int main(int argc, char** argv) try {
  using namespace megalith;
  MEGALITH_CHECK(argc == 2);
  const Json request = Json::parse(argv[1]);
  Json answers;
  for (const auto& [name, job] : request.at("jobs").items())
    answers[name] = routes_of(request, job);
  std::puts(answers.dump().c_str());
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
