// Starts Megalith's own ranks, and watches them until none is left.
#pragma once

#include "base/os/process.h"
#include "launch/worker_group.h"

namespace megalith {

// Forwards stop signals to the ranks and waits for them to exit. A rank explains a failure by
// writing a Failure to the socket in kReportVariable, and the caller reports it. `timeout` is the
// ranks' timeout, in seconds.
JobExit supervise(const Program& program, WorkerGroup workers, double timeout);

}  // namespace megalith
