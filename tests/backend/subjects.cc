#include "backend/conformance.h"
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
  return all;
}

}  // namespace megalith
