#include "checkpoint/native/run_folder.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/native/manifest.h"
#include "io/untrusted.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

constexpr std::string_view kDeepSpeedLatestName = "latest";
constexpr int64_t kLargestPointer = 1 << 12;

std::string word_in(const fs::path& pointer) {
  std::string text = read_bytes(pointer, kLargestPointer);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::erase_if(text, [](unsigned char c) { return std::isspace(c); });
  return text;
}

// Returns the folder that a "latest" file names, if both exist.
std::optional<fs::path> named_by(const fs::path& pointer) {
  if (!fs::is_regular_file(pointer)) return std::nullopt;
  const std::string word = word_in(pointer);
  const fs::path root = pointer.parent_path();
  std::vector<fs::path> folders;
  if (const auto iteration = parse_integer(word)) {
    folders = {iteration_folder(root, *iteration), root / fmt::format("global_step{}", *iteration)};
  }
  if (is_plain_name(word)) folders.push_back(root / word);
  const auto found =
      std::ranges::find_if(folders, [](auto& path) { return fs::is_directory(path); });
  return found == folders.end() ? std::nullopt : std::optional(*found);
}

[[noreturn]] void refuse_pointer(const fs::path& pointer) {
  refuse(
      "{} says '{:.40}', and there is no such checkpoint beside it; correct it, or give --load "
      "an iter_ or global_step folder",
      pointer.string(), word_in(pointer));
}

}  // namespace

bool is_own_checkpoint(const fs::path& folder) {
  std::error_code no_link;
  return fs::exists(folder / kManifestName) ||
         fs::read_symlink(folder.parent_path() / kLastName, no_link) == folder.filename();
}

bool is_checkpoint_in(const fs::path& checkpoint, const fs::path& root) {
  std::error_code missing;
  return fs::equivalent(checkpoint / "..", root, missing) ||
         (iteration_of(checkpoint) &&
          fs::equivalent(fs::absolute(checkpoint).parent_path(), root, missing));
}

fs::path iteration_folder(const fs::path& root, int64_t iteration) {
  return root / fmt::format("iter_{:07}", iteration);
}

std::vector<int64_t> iteration_folders(const fs::path& root) {
  std::vector<int64_t> iterations;
  std::error_code missing;
  for (const fs::path& entry : fs::directory_iterator(root, missing)) {
    const std::string name = entry.filename();
    const auto iteration = name.starts_with("iter_") ? parse_integer(name.substr(5)) : std::nullopt;
    if (iteration && iteration_folder(root, *iteration) == entry) {
      iterations.push_back(*iteration);
    }
  }
  std::ranges::sort(iterations);
  return iterations;
}

std::vector<int64_t> saved_iterations(const fs::path& root) {
  std::vector<int64_t> iterations = iteration_folders(root);
  std::erase_if(iterations, [&](int64_t iteration) {
    return !is_own_checkpoint(iteration_folder(root, iteration));
  });
  return iterations;
}

std::optional<int64_t> iteration_of(const fs::path& folder) {
  const std::string name = folder.filename();
  for (const std::string_view start : {"iter_", "global_step"}) {
    if (name.starts_with(start)) return parse_integer(name.substr(start.size()));
  }
  return name == "release" ? std::optional<int64_t>(0) : std::nullopt;
}

std::vector<fs::path> enclosing_folders(const fs::path& folder) {
  std::vector<fs::path> folders;
  fs::path path = (fs::absolute(folder.empty() ? "." : folder) / "").lexically_normal();
  for (int left = 2; left > 0;) {
    path = folders.emplace_back(path.parent_path());
    left -= !iteration_of(path) && !path.filename().string().starts_with("mp_rank_");
  }
  return folders;
}

fs::path own_pointer(const fs::path& root) {
  const auto named = named_by(root / kLatestName);
  const bool taken = named && !is_own_checkpoint(*named);
  return root / (taken || fs::exists(root / kSecondLatestName) ? kSecondLatestName : kLatestName);
}

std::optional<fs::path> latest_checkpoint(const fs::path& root) {
  const fs::path own = own_pointer(root);
  std::optional<fs::path> latest = named_by(own);
  if (!latest && fs::exists(own)) refuse_pointer(own);
  if (const std::vector<int64_t> saved = saved_iterations(root); !latest && !saved.empty()) {
    latest = iteration_folder(root, saved.back());
  }
  for (const std::string_view name : {kLatestName, kDeepSpeedLatestName}) {
    const auto theirs = named_by(root / name);
    if (theirs && (!latest || iteration_of(*theirs) > iteration_of(*latest))) latest = theirs;
  }
  if (!latest && fs::is_regular_file(root / kDeepSpeedLatestName)) {
    refuse_pointer(root / kDeepSpeedLatestName);
  }
  return latest;
}

}  // namespace megalith
