#include "config/launch_flags.h"

namespace megalith {

void add_launch_flags(FlagTable& table, LaunchConfig& c) {
  constexpr Range kIndex{.least = 0, .most = 1 << 16};
  table.begin_group("Launch");
  table
      .add("--nproc-per-node", c.ranks_per_node, {1, 1024},
           "Ranks to start here (default one for each GPU)")
      .alias("--nproc_per_node")
      .alias("--num_gpus");
  table.add("--nnodes", c.nodes, {1, kIndex.most}, "Nodes that run this command (default 1)")
      .alias("--num_nodes");
  table.add("--node-rank", c.node_rank, kIndex, "Which of them this is, from 0")
      .alias("--node_rank");
  table.add("--master-addr", "HOST", c.master_address, "Node 0 (default MASTER_ADDR)")
      .alias("--master_addr");
  table
      .add("--master-port", c.master_port, {1, 65535},
           "Where it listens (default MASTER_PORT, else 29500; on one node, a free port)")
      .alias("--master_port");
  table.add("--hostfile", "FILE", c.hostfile, "DeepSpeed's or MPI's, with this host alone in it");
  table.add_choice<std::optional<bool>, bool>(
      "--distributed-backend", c.nccl, {{"nccl", true}, {"gloo", false}},
      "(default nccl on GPUs; gloo lets ranks share a card)");
  table.add("--distributed-timeout-minutes", c.timeout_minutes, {0.01, 100'000},
            "The longest that ranks wait for each other");
  table.add("--local-rank", c.local_rank, {-1, kIndex.most}, "").alias("--local_rank");
}

}  // namespace megalith
