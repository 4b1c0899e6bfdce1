#include "backend/conformance.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/gpu_loader.h"
#include "support/strict_backend.h"

namespace megalith {

std::vector<Subject> subjects() {
  std::vector<Subject> all{{"strict", [] { return std::make_unique<StrictBackend>(); }}};
  for (const std::string& name : instruction_sets()) {
    all.push_back({name, [name] {
                     use_instruction_set(name);
                     return make_cpu_backend({3, "test"});  // So that work divides unevenly.
                   }});
  }
  all.push_back({"emulated_gpu", [] { return cuda::make_backend({}); }});
  if (!gpu_absence()) all.push_back({"gpu", [] { return open_gpu({}); }});
  return all;
}

}  // namespace megalith
