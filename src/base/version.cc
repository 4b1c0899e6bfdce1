#include "base/version.h"

#include "base/strings.h"
#include "commit.h"

namespace megalith {

std::string version() { return MEGALITH_VERSION " (commit " MEGALITH_COMMIT ")"; }

std::map<std::string, std::string> library_versions() {
  std::map<std::string, std::string> versions{{"compiler", __VERSION__}};
  for (const std::string& entry : split(MEGALITH_LIBRARIES, ',')) {
    const auto parts = split(entry, '=');
    versions[parts[0]] = parts[1];
  }
  return versions;
}

}  // namespace megalith
