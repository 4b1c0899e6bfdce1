#include "checkpoint/native/manifest.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/version.h"
#include "io/json.h"
#include "io/untrusted.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

// Version 2 adds a later phase of the blend and a restarted schedule. A checkpoint with neither is
// written as version 1, so that the earlier release can go on with it.
constexpr int64_t kFormatVersion = 2;

[[noreturn]] void damaged(const fs::path& path, std::string_view why) {
  throw Error(Status::kRefused, cause::kCheckpointCorrupt,
              fmt::format("{} {}; copy it again, or give --load an earlier iter_ folder",
                          path.string(), why));
}

bool is_of_tensors(std::string_view name) { return name.ends_with(".safetensors"); }

[[noreturn]] void damaged_or_edited(const fs::path& path) {
  throw Error(
      Status::kRefused, cause::kCheckpointCorrupt,
      fmt::format("{} does not match its checksum; copy it again, or give --load an earlier "
                  "iter_ folder. If you edited it, add a blank line at its end",
                  path.string()));
}

void warn_of_edit(const fs::path& path) {
  warn_of("odd-checkpoint", "{} has been edited since it was saved, and is taken as it is",
          path.string());
}

// The seal is the manifest's first member. It gives the size and the checksum of the text after it.
std::string seal_of(const FileDigest& rest) {
  return fmt::format("{{\n  \"checksum\": \"{:08x}-{}\",\n", rest.bytes, rest.xxh3);
}

// After a bit flip anywhere, either the size or the checksum still matches. After an edit, or in a
// manifest that never had a seal, neither does.
bool is_sealed(std::string_view text, const fs::path& path) {
  const std::string_view seal = text.substr(0, seal_of(FileDigest::of("")).size());
  const FileDigest rest = FileDigest::of(text.substr(seal.size()));
  if (seal == seal_of(rest)) return true;
  if (contains(seal, fmt::format("{:08x}-", rest.bytes)) || contains(seal, rest.xxh3))
    damaged_or_edited(path);
  return false;
}

// Configs are short, so every bit is tried. If no single flip restores the checksum, the file was
// edited.
bool may_be_damage(std::string_view now, const FileDigest& saved) {
  constexpr size_t kLongestSearched = 8 << 10;
  if (now.size() > kLongestSearched) return true;
  std::string bytes(now);
  for (char& byte : bytes) {
    const char found = byte;
    for (int bit = 0; bit < 8; ++bit) {
      byte = char(found ^ 1 << bit);
      if (FileDigest::of(bytes) == saved) return true;
    }
    byte = found;
  }
  return false;
}

void verify_small_files(const fs::path& folder, const Manifest& manifest, bool warns) {
  for (const auto& [name, expected] : manifest.files) {
    if (is_of_tensors(name)) continue;
    const fs::path path = folder / name;
    if (!fs::exists(path)) {
      // Users delete the optimizer's files to save space. Resuming reports them as missing.
      if (warns && !name.starts_with("optimizer."))
        warn_of("odd-checkpoint", "{} was saved with this checkpoint, and is missing",
                path.string());
    } else if (const MappedFile file = map_untrusted(path);
               std::ssize(file.bytes()) != expected.bytes) {
      if (warns) warn_of_edit(path);
    } else if (FileDigest::of_file(file.path()) != expected) {
      if (may_be_damage(file.bytes(), expected)) damaged_or_edited(path);
      if (warns) warn_of_edit(path);
    }
  }
}

int64_t count_in(const JsonObject& object, const std::string& key, const fs::path& path) {
  const auto value = object.get<int64_t>(key);
  if (value < 0 || value > 1LL << 53) damaged(path, fmt::format("has {} as \"{}\"", value, key));
  return value;
}

Json blend_json(const BlendState& blend) {
  Json json = {{"phase_start", blend.start},
               {"period", blend.period},
               {"plain_passes", blend.plain_passes},
               {"seed", blend.seed},
               {"seq_length", blend.sequence_length}};
  for (const BlendState::Source& source : blend.sources) {
    json["sources"].push_back({{"id", source.id},
                               {"share", source.share},
                               {"planned_samples", source.planned},
                               {"earlier_samples", source.earlier},
                               {"phase_samples", source.taken}});
  }
  return json;
}

BlendState read_blend(const JsonObject& object, const fs::path& path) {
  const auto count = [&](const JsonObject& of, const char* key) { return count_in(of, key, path); };
  BlendState blend{.start = count(object, "phase_start"),
                   .period = count(object, "period"),
                   .plain_passes = count(object, "plain_passes"),
                   .seed = count(object, "seed"),
                   .sequence_length = count(object, "seq_length")};
  blend.next = blend.start;
  for (const Json& item : object.array("sources")) {
    const JsonObject source(item, path.string());
    const bool follows_last = !blend.sources.empty() && blend.sources.back().share == 0;
    const BlendState::Source& read = blend.sources.emplace_back(
        BlendState::Source{source.get<std::string>("id"), source.get<double>("share"),
                           count(source, "planned_samples"), count(source, "earlier_samples"),
                           count(source, "phase_samples")});
    blend.next += read.taken;
    if (read.share < 0 || read.share > (follows_last ? 0 : 1) || read.planned == 0 ||
        blend.next > 1LL << 53)
      damaged(path, "has an impossible blend");
  }
  if (blend.active() == 0) damaged(path, "has an empty blend");
  return blend;
}

}  // namespace

std::string manifest_text(const Manifest& manifest) {
  const RunState& state = manifest.state;
  const bool has_changed_course =
      state.lr_restart || (manifest.training_blend && manifest.training_blend->start > 0);
  Json json = {{"format_version", has_changed_course ? kFormatVersion : 1},
               {"megalith", version()},
               {"libraries", library_versions()},
               {"iteration", state.iteration},
               {"consumed_samples", state.consumed_samples},
               {"updates", state.updates},
               {"updated_samples", state.updated_samples},
               {"loss_scale",
                {{"value", state.loss_scale.value},
                 {"clean_steps", state.loss_scale.clean_steps},
                 {"overflows", state.loss_scale.overflows}}},
               {"owes_validation", state.owes_validation},
               {"data", manifest.data},
               {"settings", manifest.settings}};
  if (state.best_loss)
    json["best"] = {{"validation_loss", *state.best_loss}, {"iteration", state.best_iteration}};
  if (state.best_loss && !state.best_validation_digest.empty())
    json["best"]["data_xxh3"] = state.best_validation_digest;
  if (state.target_reached_with) json["target_reached_with"] = *state.target_reached_with;
  if (!manifest.data_digest.empty()) json["data_xxh3"] = manifest.data_digest;
  if (!manifest.base_digest.empty()) json["base_xxh3"] = manifest.base_digest;
  if (!manifest.base_settings.empty()) json["base_settings"] = manifest.base_settings;
  if (manifest.training_blend) json["training_blend"] = blend_json(*manifest.training_blend);
  if (manifest.validation_blend) json["validation_blend"] = blend_json(*manifest.validation_blend);
  if (const auto& restart = state.lr_restart) {
    json["lr_restart"] = {{"samples", restart->samples},
                          {"warmup_samples", restart->warmup},
                          {"from", restart->from},
                          {"peak", restart->peak}};
    if (restart->decoupled_from) json["lr_restart"]["decoupled_from"] = *restart->decoupled_from;
  }
  if (manifest.epoch_samples) json["epoch_samples"] = *manifest.epoch_samples;
  if (manifest.context) json["context"] = *manifest.context;
  for (const auto& [name, digest] : manifest.files) {
    json["files"][name] = {{"bytes", digest.bytes}, {"xxh3", digest.xxh3}};
  }
  const std::string rest = dump_json(json, 2).substr(std::strlen("{\n")) + "\n";
  return seal_of(FileDigest::of(rest)) + rest;
}

std::optional<Manifest> read_manifest(const fs::path& folder, bool warns) {
  const fs::path path = folder / kManifestName;
  if (!fs::exists(path)) return std::nullopt;
  const std::string text = read_bytes(path);
  const bool sealed = is_sealed(text, path);
  const Json json = parse_json(text, path);
  const JsonObject top(json, path.string());
  if (const auto format = top.get<int64_t>("format_version"); format > kFormatVersion) {
    refuse("{} has format version {}, and this build reads up to {}; upgrade Megalith",
           path.string(), format, kFormatVersion);
  }
  if (warns && !sealed && top.has("checksum")) warn_of_edit(path);
  const auto count = [&](const JsonObject& object, const std::string& key) {
    return count_in(object, key, path);
  };
  const JsonObject scale = top.object("loss_scale");
  Manifest manifest{
      .state = {.iteration = count(top, "iteration"),
                .consumed_samples = count(top, "consumed_samples"),
                .updates = count(top, "updates"),
                .updated_samples = count(top, "updated_samples"),
                .loss_scale = {scale.get<double>("value"), count(scale, "clean_steps"),
                               count(scale, "overflows")},
                .owes_validation = top.get("owes_validation", false)},
      .data = top.get<std::string>("data", "")};
  manifest.state.target_reached_with = top.find<double>("target_reached_with");
  manifest.data_digest = top.get<std::string>("data_xxh3", "");
  manifest.base_digest = top.get<std::string>("base_xxh3", "");
  if (top.has("base_settings")) {
    const JsonObject base = top.object("base_settings");
    for (const auto& item : base.json().items())
      manifest.base_settings[item.key()] = base.get<std::string>(item.key());
  }
  if (top.has("training_blend"))
    manifest.training_blend = read_blend(top.object("training_blend"), path);
  if (top.has("validation_blend"))
    manifest.validation_blend = read_blend(top.object("validation_blend"), path);
  if (manifest.training_blend && manifest.training_blend->start > manifest.state.consumed_samples)
    damaged(path, "has a blend that starts after its last sample");
  if (top.has("lr_restart")) {
    const JsonObject restart = top.object("lr_restart");
    manifest.state.lr_restart = {count(restart, "samples"), restart.get<double>("warmup_samples"),
                                 restart.get<double>("from"), restart.get<double>("peak"),
                                 restart.find<double>("decoupled_from")};
  }
  if (top.has("epoch_samples")) manifest.epoch_samples = count(top, "epoch_samples");
  if (top.has("context")) manifest.context = count(top, "context");
  if (top.has("best")) {
    manifest.state.best_loss = top.object("best").get<double>("validation_loss");
    manifest.state.best_validation_digest = top.object("best").get<std::string>("data_xxh3", "");
    manifest.state.best_iteration = count(top.object("best"), "iteration");
  }
  if (const double value = manifest.state.loss_scale.value; value <= 0) {
    damaged(path, fmt::format("has a loss scale of {}", value));
  }
  const JsonObject settings = top.object("settings"), files = top.object("files");
  for (const auto& item : settings.json().items()) {
    Values& values = manifest.settings[item.key()];
    for (const Json& value : settings.array(item.key())) {
      if (!value.is_string()) damaged(path, "has a setting that is not text");
      values.push_back(value);
    }
  }
  for (const auto& item : files.json().items()) {
    if (!stays_in_folder(item.key())) damaged(path, "names a file in another folder");
    const JsonObject file = files.object(item.key());
    manifest.files[item.key()] = {count(file, "bytes"), file.get<std::string>("xxh3")};
  }
  verify_small_files(folder, manifest, warns);
  return manifest;
}

void verify_files(const fs::path& folder, const Manifest& manifest, std::string_view stem,
                  Partition partition) {
  for (int number = 0; const auto& [name, expected] : manifest.files) {
    if (!is_of_tensors(name) || !name.starts_with(stem) ||
        number++ % partition.count != partition.index)
      continue;
    if (!fs::exists(folder / name)) damaged(folder / name, "is missing");
    const MappedFile file = map_untrusted(folder / name);
    if (std::ssize(file.bytes()) != expected.bytes) {
      damaged(file.path(),
              fmt::format("has {} bytes and was saved with {}",
                          human_count(std::ssize(file.bytes())), human_count(expected.bytes)));
    }
    if (FileDigest::of_file(file.path()) != expected)
      damaged(file.path(), "does not match its checksum");
  }
}

void verify_checkpoint(const fs::path& folder, OptimizerFiles optimizer, Partition partition) {
  // A crash of the machine can leave a file short or full of zeros. A slip in an edit does neither.
  const auto require_whole = [](const fs::path& path) {
    if (!fs::exists(path)) damaged(path, "is missing");
    const MappedFile file = map_untrusted(path);
    const size_t last = file.bytes().find_last_not_of(" \t\r\n");
    if (last == std::string::npos || file.bytes()[last] != '}' || file.bytes().find('\0') < last)
      damaged(path, "is not JSON");
  };
  require_whole(folder / kManifestName);
  Manifest manifest = read_manifest(folder, /*warns=*/false).value();
  const auto is_optimizer = [](const auto& file) { return file.first.starts_with("optimizer"); };
  const auto is_there = [&](const auto& file) {
    return is_optimizer(file) && is_of_tensors(file.first) && fs::exists(folder / file.first);
  };
  if (optimizer == OptimizerFiles::kIgnored ||
      (optimizer == OptimizerFiles::kIfThere && std::ranges::none_of(manifest.files, is_there)))
    std::erase_if(manifest.files, is_optimizer);
  verify_files(folder, manifest, "", partition);
  for (const auto& [name, digest] : manifest.files) {
    const bool is_needed =
        name == "config.json" || name == "adapter_config.json" || name.ends_with(".index.json");
    if (is_needed || (name.ends_with(".json") && fs::exists(folder / name)))
      require_whole(folder / name);
  }
}

}  // namespace megalith
