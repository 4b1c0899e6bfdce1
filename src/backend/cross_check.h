// Runs the same work on the CPU and on a device, and compares the result of every operation.
#pragma once

#include "backend/backend.h"

namespace megalith {

// `work` must queue the same operations each time that it is called. Each of the device's results
// is replaced by the CPU's once compared, so a mismatch lies with the operation that is named.
void cross_check(Backend& device, DType type, const std::function<void(Backend&)>& work);

}  // namespace megalith
