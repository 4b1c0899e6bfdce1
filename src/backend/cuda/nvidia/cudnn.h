// Access to cuDNN's planner on a machine with no GPU, for tests.
#pragma once

#include "backend/cuda/experts/grouped.h"

namespace megalith::cuda {

// Opens cuDNN for an absent GPU, given its properties in cuDNN's JSON. The result builds plans as
// it would on that GPU, but cannot run them.
std::unique_ptr<SdpaLibrary> open_cudnn_without_device(int sm, const std::string& properties);
std::unique_ptr<GroupedGemmLibrary> open_grouped_gemms_without_device(
    int sm, const std::string& properties);

}  // namespace megalith::cuda
