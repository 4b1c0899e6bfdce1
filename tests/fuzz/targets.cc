#include "fuzz/targets.h"

#include "base/log.h"
#include "support/helpers.h"

namespace megalith::fuzz {

bool accepts(const Target& target, std::string_view input) {
  setenv("HF_HUB_OFFLINE", "1", /*replace=*/1);  // An input may name a model.
  const bool was_quiet = log_is_quiet();
  set_log_quiet(true);
  bool accepted = true;
  try {
    target.read(input);
  } catch (const Error& error) {
    if (error.status() != Status::kRefused) throw;
    accepted = false;
  }
  set_log_quiet(was_quiet);
  return accepted;
}

std::vector<std::string_view> parts_of(std::string_view input) {
  constexpr std::string_view kBetween = "\n=====\n";
  std::vector<std::string_view> parts;
  for (size_t end = input.find(kBetween); end != input.npos; end = input.find(kBetween)) {
    parts.push_back(input.substr(0, end));
    input.remove_prefix(end + kBetween.size());
  }
  parts.push_back(input);
  return parts;
}

fs::path folder_of(std::string_view input, const std::vector<std::string>& names) {
  static const TempFolder folder;
  for (const std::string& name : names_in(folder.path())) fs::remove_all(folder / name);
  const std::vector<std::string_view> parts = parts_of(input);
  for (size_t i = 0; i < std::min(parts.size(), names.size()); ++i) {
    if (!parts[i].empty()) folder.write(names[i], parts[i]);
  }
  return folder.path();
}

}  // namespace megalith::fuzz
