#include "backend/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "base/log.h"

namespace megalith {

std::unique_ptr<Backend> open_backend(Device device, std::optional<int64_t> threads) {
  if (device == Device::kCuda)
    refuse("--device cuda: this build has no GPU back end; use --device cpu");
  std::unique_ptr<Backend> backend = make_cpu_backend(choose_threads(threads));
  info("device: {}", backend->describe());
  return backend;
}

}  // namespace megalith
