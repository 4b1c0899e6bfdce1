#include "data/data_files.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/rows/data_choice.h"
#include "hub/datasets.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

constexpr std::string_view kHubPrefix = "hf://datasets/";

// A path that cannot be examined counts as existing, so that opening it reports the real error.
bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::status(path, error).type() != fs::file_type::not_found;
}

bool is_folder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

struct DataPath {
  enum class Kind { kFile, kFolder, kGlob, kHub, kMissing };

  Kind kind = Kind::kMissing;
  std::string base;                // The path without its :CONFIG and :SPLIT.
  std::vector<std::string> words;  // The config and the split, as far as they are given.
  HubName hub;
};

DataPath parse(const std::string& path) {
  using enum DataPath::Kind;
  const bool forced = path.starts_with(kHubPrefix);
  const size_t start = forced ? kHubPrefix.size() : 0;
  if (!forced && is_there(path)) return {is_folder(path) ? kFolder : kFile, path};

  DataPath parsed{.base = path};
  for (size_t colon = 0;
       parsed.words.size() < 2 && (colon = parsed.base.rfind(':')) != path.npos && colon > start;) {
    parsed.words.insert(parsed.words.begin(), parsed.base.substr(colon + 1));
    parsed.base.resize(colon);
    if (!forced && is_folder(parsed.base)) return {kFolder, parsed.base, parsed.words};
  }
  const auto hub = HubName::parse(parsed.base.substr(start));
  // data/train.jsonl, data/books_text_document and anything in an existing folder are local paths.
  if (hub && (forced || (!is_there(hub->owner) && format_named_in(hub->model).empty() &&
                         !hub->model.ends_with("_document") && !hub->model.ends_with(".bin") &&
                         !hub->model.ends_with(".idx")))) {
    parsed.kind = kHub;
    parsed.hub = *hub;
    parsed.hub.is_data = true;
    return parsed;
  }
  return {!forced && has_wildcard(path) ? kGlob : kMissing, path};
}

std::vector<fs::path> files_of_glob(const std::string& pattern) {
  std::vector<fs::path> files = expand_glob(pattern);
  std::erase_if(files, [](const fs::path& file) { return is_side_file(file); });
  if (files.empty()) refuse("no file matches {}; check the pattern", on_one_line(pattern));
  const FileNames names(files.begin(), files.end());
  std::set<std::string> splits;
  for (const fs::path& file : files) {
    // A folder that all share says nothing, and adds only one name.
    const std::string own = split_named_in(file.filename());
    splits.insert(own.empty() ? split_named_in(file.parent_path().filename()) : own);
  }
  splits.erase("");
  info("{}: {} ({})", on_one_line(pattern), count_of(std::ssize(files), "file"), some_of(names));
  if (splits.size() > 1 && splits.contains("train")) {
    refuse(
        "{} matches files of several splits ({}), so held-out rows would be trained on; narrow the "
        "pattern, or name each file",
        on_one_line(pattern), some_of({splits.begin(), splits.end()}));
  } else if (splits.size() > 1) {
    warn_of("odd-data", "{} takes files of several splits together: {}", on_one_line(pattern),
            some_of({splits.begin(), splits.end()}));
  }
  return files;
}

std::vector<fs::path> files_of_folder(const DataPath& path, std::string_view split) {
  const fs::path folder = path.base;
  const DataSetFiles set{
      .name = path.base, .names = files_under(folder), .read = [&](const std::string& name) {
        return read_bytes(folder / name);
      }};
  std::vector<fs::path> files;
  for (const std::string& name : choose_files(set, path.words, split))
    files.push_back(folder / name);
  return files;
}

struct Resolved {
  struct Answer {
    std::vector<fs::path> files;
    std::exception_ptr refusal;
  };

  std::mutex mutex;
  std::map<std::pair<std::string, std::string>, Answer> answers;
  std::map<std::string, std::string> commits;  // Cached, so that all splits come from one commit.
};

Resolved& resolved() {
  static Resolved paths;
  return paths;
}

std::string hub_path(const HubName& name, const std::vector<std::string>& words = {}) {
  return fmt::format("{}{}@{}{}{}", kHubPrefix, name.repository(), name.revision,
                     words.empty() ? "" : ":", join(words, ":"));
}

// The caller must hold the mutex of resolved().
const std::string& commit_of(const DataPath& path) {
  std::string& commit = resolved().commits[hub_path(path.hub)];
  if (commit.empty()) commit = data_commit(path.hub, path.base);
  return commit;
}

}  // namespace

std::vector<fs::path> locate_data(const std::string& path, std::string_view split) {
  using enum DataPath::Kind;
  const DataPath parsed = parse(path);
  if (parsed.kind == kFile) return {path};
  if (parsed.kind == kMissing) {
    refuse(
        "{} does not exist; name a file, a folder, a glob, or a data set on the hub such as "
        "openai/gsm8k:main",
        on_one_line(path));
  }
  const std::scoped_lock lock(resolved().mutex);
  const auto [entry, is_new] =
      resolved().answers.try_emplace({path, parsed.kind == kGlob ? "" : std::string(split)});
  Resolved::Answer& answer = entry->second;
  try {
    if (is_new) {
      answer.files =
          parsed.kind == kGlob ? files_of_glob(path)
          : parsed.kind == kFolder
              ? files_of_folder(parsed, split)
              : download_data(parsed.hub, parsed.base, commit_of(parsed), parsed.words, split);
    }
  } catch (const fs::filesystem_error& error) {
    answer.refusal = std::make_exception_ptr(
        Error(Status::kRefused, cause::kNone,
              fmt::format("cannot use {}: {}; check the path and its permissions",
                          on_one_line(error.path1()), error.code().message())));
  } catch (...) {
    answer.refusal = std::current_exception();
  }
  if (answer.refusal) std::rethrow_exception(answer.refusal);
  return answer.files;
}

bool is_hub_data(const std::string& path) { return parse(path).kind == DataPath::Kind::kHub; }

bool names_data(const std::string& path) {
  const DataPath::Kind kind = parse(path).kind;
  if (kind != DataPath::Kind::kGlob) return kind != DataPath::Kind::kMissing;
  try {
    return !expand_glob(path).empty();
  } catch (const std::runtime_error&) {
    return true;  // Something is there, and locate_data says what is wrong with it.
  }
}

std::string anchored_data_path(const std::string& path) {
  DataPath parsed = parse(path);
  if (parsed.kind != DataPath::Kind::kHub) return fs::absolute(path);
  const std::scoped_lock lock(resolved().mutex);
  parsed.hub.revision = commit_of(parsed);
  return hub_path(parsed.hub, parsed.words);
}

std::vector<std::string> with_revisions_of(const std::vector<std::string>& stored,
                                           std::vector<std::string> paths) {
  std::vector<std::pair<DataPath, std::string>> pinned;
  for (const std::string& path : stored) {
    if (DataPath then = parse(path); then.kind == DataPath::Kind::kHub)
      pinned.emplace_back(std::move(then), path);
  }
  for (std::string& path : paths) {
    const DataPath now = parse(path);
    if (now.kind != DataPath::Kind::kHub || contains(now.base, "@")) continue;
    const auto same = std::ranges::find_if(pinned, [&](const auto& then) {
      return now.hub.repository() == then.first.hub.repository() && now.words == then.first.words;
    });
    if (same != pinned.end()) path = same->second;
  }
  return paths;
}

}  // namespace megalith
