#include "train/resume/stored_paths.h"

#include <charconv>

#include "base/strings.h"
#include "data/data_path.h"
#include "io/digest.h"
#include "tokenizer/utf8.h"

namespace megalith {
namespace {

constexpr std::string_view kUp = "../", kOutside = "@";

bool holds_paths(const std::string& flag) {
  return flag.ends_with("-path") || flag == "--chat-template";
}

std::string percent_encoded(std::string_view path) {
  std::string text;
  while (!path.empty()) {
    const auto [code, length] = first_character(path);
    const bool is_plain = code >= 0 && code != '%';
    for (const char byte : path.substr(0, length))
      text += is_plain ? std::string(1, byte) : fmt::format("%{:02X}", uint8_t(byte));
    path.remove_prefix(length);
  }
  return text;
}

std::string percent_decoded(std::string_view text) {
  std::string path;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%' && i + 2 < text.size()) {
      std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16);
      i += 2;
    }
    path += char(byte);
  }
  return path;
}

// Empty unless `path` is below `folder`.
fs::path relative_below(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  const bool is_below = folder != folder.root_path() && std::ranges::count(relative, "..") == 0;
  return is_below ? relative : fs::path();
}

fs::path absolute_folder(const fs::path& path) {
  return (fs::absolute(path) / "").lexically_normal().parent_path();
}

// Links are kept, since a project may link to its data, unless a ".." follows one.
fs::path without_dots(const fs::path& path) {
  std::error_code unreadable;
  const fs::path real = fs::weakly_canonical(path, unreadable), plain = absolute_folder(path);
  return real.empty() || absolute_folder(real) == fs::weakly_canonical(plain, unreadable) ? plain
                                                                                          : real;
}

Values outside_folders_in(const fs::path& root) {
  Values folders = split(peek_file(root / kOutsideFoldersName), '\0');
  std::erase(folders, "");
  return folders;
}

std::string hash_of(const std::string& folder) { return FileDigest::of(folder).xxh3; }

// The places where a stored path may be now, the likeliest first.
std::vector<fs::path> candidates_for(const std::string& stored, const fs::path& checkpoint) {
  const std::string path = percent_decoded(stored);
  std::string_view name = path;
  while (name.starts_with(kUp)) name.remove_prefix(kUp.size());
  if (path.starts_with(kOutside)) name.remove_prefix(name.find('/') + 1);

  std::vector<fs::path> found;
  const fs::path real = fs::weakly_canonical(checkpoint);
  // A checkpoint that set_aside_after() moved lies one folder deeper.
  for (const fs::path& folder : {checkpoint, real, checkpoint.parent_path()}) {
    if (path.starts_with(kUp)) {
      found.push_back((folder / path).lexically_normal());
      continue;
    }
    for (const fs::path outside : outside_folders_in(folder.parent_path())) {
      if (path.substr(kOutside.size()).starts_with(hash_of(outside)))
        found.push_back(outside / name);
    }
  }
  found.push_back(fs::current_path() / name);
  return found;
}

}  // namespace

StoredPaths store_paths(Settings settings, const fs::path& save) {
  const fs::path run = absolute_folder(save), here = fs::current_path();
  const fs::path project = relative_below(run, here).empty() ? run.parent_path() : here;
  const fs::path up = project.lexically_relative(run / "iter_N");
  Values folders = outside_folders_in(save);  // Earlier checkpoints may need these.
  for (auto& [flag, values] : settings) {
    for (std::string& value : values) {
      if (!holds_paths(flag) || !value.starts_with('/')) continue;
      const fs::path path = without_dots(value);
      if (const fs::path inside = relative_below(path, project); !inside.empty()) {
        value = percent_encoded((up / inside).lexically_normal().native());
        continue;
      }
      const std::string folder = path.parent_path();
      if (std::ranges::count(folders, folder) == 0) folders.push_back(folder);
      value = fmt::format("{}{}/{}", kOutside, hash_of(folder),
                          percent_encoded(path.filename().native()));
    }
  }
  return {std::move(settings), join(folders, {"\0", 1})};
}

Settings restore_paths(Settings settings, const fs::path& checkpoint) {
  const auto key = settings.find("--json-keys");
  const DataConfig config{.json_key = key == settings.end() ? "text" : join(key->second, "")};
  const fs::path folder = absolute_folder(checkpoint);
  for (auto& [flag, values] : settings) {
    for (std::string& value : values) {
      if (!holds_paths(flag) || !(value.starts_with(kUp) || value.starts_with(kOutside))) continue;
      const std::vector<fs::path> places = candidates_for(value, folder);
      const auto place = std::ranges::find_if(
          places, [&](const fs::path& path) { return is_data_path(path, config); });
      value = place == places.end() ? places.front() : *place;
    }
  }
  return settings;
}

}  // namespace megalith
