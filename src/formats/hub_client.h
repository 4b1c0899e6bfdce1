// One model on the Hugging Face hub, or on the mirror that HF_ENDPOINT names.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "formats/http.h"
#include "formats/hub_cache.h"

namespace megalith {

class HubClient {
 public:
  // `not_here` starts a message about a model that cannot be found: the user may have meant a path.
  HubClient(HubName name, std::string not_here);

  struct Listing {
    std::string commit;
    std::set<std::string> files;
  };
  // `briefly` makes one short attempt, for a caller that can do without.
  Listing list(bool briefly);

  // Puts `file` into the commit's snapshot, unless it is there.
  void fetch(const HubCache& cache, const std::string& commit, const std::string& file);

 private:
  struct RemoteFile {
    std::string name, url, hash;
    int64_t size = 0;
  };

  RemoteFile describe(const std::string& commit, const std::string& file);
  void download(const RemoteFile& file, const fs::path& blob);
  // Returns if the response is no refusal.
  void explain_refusal(const HttpResponse& response) const;

  HubName name_;
  std::string not_here_, endpoint_;
  bool has_token_;
  int64_t stall_seconds_;
  HttpClient http_;
};

}  // namespace megalith
