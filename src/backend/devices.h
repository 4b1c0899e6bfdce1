#pragma once

#include <optional>

#include "backend/backend.h"

namespace megalith {

enum class Device { kAuto, kCpu, kCuda };

// Opens the device and says in the log which it is.
std::unique_ptr<Backend> open_backend(Device device, std::optional<int64_t> threads);

}  // namespace megalith
