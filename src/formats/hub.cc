#include "formats/hub.h"

#include "base/error.h"

namespace megalith {

fs::path locate_model(const std::string& name, HubFiles /*files*/) {
  if (!fs::exists(name)) refuse("{} does not exist; check the path", name);
  return name;
}

}  // namespace megalith
