// Finds a GPU and loads the CUDA module. The program itself links to nothing of NVIDIA's, so that
// one build runs with a driver or without.
#pragma once

#include <optional>

#include "backend/backend.h"
#include "backend/gpu_options.h"
#include "base/file.h"

namespace megalith {

// Returns why there is no GPU here, or nullopt if there is one, usable or not.
std::optional<std::string> gpu_absence();
// Refuses --device cuda, with that reason, if there is no GPU.
void require_gpu();

// The number of visible GPUs; 0 if the driver is missing or does not start. It takes no GPU memory,
// and a child process may use a GPU afterwards once it has called exec.
// Where NVIDIA's wheels would be, if pip has installed this program.
fs::path nvidia_wheels();

int gpu_count();

// Whether the driver refuses to start until the NVSwitches are set up.
bool awaits_fabric_manager();

// Refuses, with the reason, a GPU that cannot be used.
std::unique_ptr<Backend> open_gpu(const GpuOptions& options);

}  // namespace megalith
