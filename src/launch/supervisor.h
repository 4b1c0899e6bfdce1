// Starts a node's ranks with torchrun's variables, and watches them until none is left.
#pragma once

#include "launch/process.h"
#include "launch/role.h"

namespace megalith {

struct Ending {
  int status = 0;
  std::optional<Failure> failure;  // The first, for the caller to report.
};

// Passes SIGINT, SIGTERM and SIGHUP on, and waits for what the ranks make of them. A rank may say
// why the job failed by writing a Failure to the socket in kReportVariable; any other program is
// judged by how it ends.
Ending supervise(const Program& program, const NodeRole& role);

}  // namespace megalith
