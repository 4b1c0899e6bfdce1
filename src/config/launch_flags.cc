#include "config/launch_flags.h"

namespace megalith {

void add_launch_flags(FlagTable& table, LaunchConfig& config) {
  table.begin_group("Launch");
  table.add("--nproc-per-node", config.ranks_per_node, kSize,
            "Ranks to start here (default one for each GPU)");
}

}  // namespace megalith
