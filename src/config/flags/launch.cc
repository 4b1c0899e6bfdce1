#include "config/flags/launch.h"

namespace megalith {
namespace {

constexpr Range kIndex{.least = 0, .most = 1 << 16};

}  // namespace

void add_node_flags(FlagTable& table, LaunchConfig& c) {
  table.begin_group("Launch");
  table.unstored
      .add("--nproc-per-node", c.ranks_per_node, {1, 1024},
           "Ranks to start here (default one for each GPU; under `run`, one)")
      .alias("--nproc_per_node")
      .alias("--num_gpus");
  table.unstored
      .add_custom("--nnodes", Flag::Arity::kOne, "N",
                  "Nodes that run this command (default 1). With MIN:MAX, training goes on while "
                  "MIN are left",
                  [&c](const Values& values) {
                    const size_t colon = values[0].find(':');
                    const int64_t fewest =
                        integer_value("--nnodes", values[0].substr(0, colon), {1, kIndex.most});
                    c.nodes = integer_value("--nnodes", values[0].substr(colon + 1),
                                            {double(fewest), kIndex.most});
                    c.fewest_nodes = fewest < c.nodes ? std::optional(fewest) : std::nullopt;
                  })
      .alias("--num_nodes");
  table.unstored.add("--node-rank", c.node_rank, kIndex, "Which of them this is, from 0")
      .alias("--node_rank");
  table.unstored.add("--master-addr", "HOST", c.master_address, "Node 0 (default MASTER_ADDR)")
      .alias("--master_addr");
  table.unstored
      .add("--master-port", c.master_port, {1, 65535},
           "Where it listens (default MASTER_PORT, else 29500; on one node, a free port)")
      .alias("--master_port");
  table.unstored.add("--allow-slow-transport", c.allow_slow_transport,
                     "Go on over sockets, though the nodes have RDMA hardware");
  table.unstored.add("--ignore-finding", "CAUSE", c.ignored_causes,
                     "Only warn of these, if the checks before the start find them");
  table.unstored.add("--sysroot", "DIR", c.sysroot, "Those checks read this tree in place of /");
}

void add_rank_flags(FlagTable& table, LaunchConfig& c) {
  table.unstored.add("--hostfile", "FILE", c.hostfile,
                     "DeepSpeed's or MPI's, with this host alone in it");
  table.unstored.add_choice<std::optional<bool>, bool>(
      "--distributed-backend", c.nccl, {{"nccl", true}, {"gloo", false}},
      "(default nccl on GPUs; gloo lets ranks share a GPU)");
  table.unstored.add("--distributed-timeout-minutes", c.timeout_minutes, {0.01, 100'000},
                     "The longest that ranks wait for each other");
  table.unstored.add("--local-rank", c.local_rank, {-1, kIndex.most}, "").alias("--local_rank");
}

void add_restart_flags(FlagTable& table, LaunchConfig& c) {
  table.unstored
      .add("--max-restarts", c.max_restarts, kIndex,
           "After a failure, start again from the last checkpoint, this many times without a new "
           "one (3 with MIN:MAX nodes)")
      .alias("--max_restarts");
  table.unstored.add("--resume-if-saved", c.resume_if_saved,
                     "If --save holds a checkpoint, continue that, whatever --load says");
}

}  // namespace megalith
