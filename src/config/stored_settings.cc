// Which of a run's flags are stored in its checkpoints.
#include <filesystem>
#include <set>

#include "base/log.h"
#include "base/strings.h"
#include "chat/source.h"
#include "config/run_config.h"
#include "data/data_files.h"

namespace megalith {
namespace {

// Makes paths absolute, since a run may be resumed from another working directory.
Values anchored(const Flag& flag, Values values) {
  std::error_code unreadable;
  const bool template_file = flag.name == "--chat-template" && is_template_path(values.at(0)) &&
                             fs::exists(values[0], unreadable);
  const bool is_data = flag.name.ends_with("data-path");
  if (!is_data && flag.name != "--data-cache-path" && !template_file) return values;
  if (is_data) values = path_words(values);
  for (std::string& value : values) {
    const bool weight = is_data && values.size() > 1 && parse_real(value);
    if (weight || value.empty()) continue;
    value = is_data ? anchored_data_path(value) : fs::absolute(value).string();
  }
  return values;
}

// A hub name that is given again keeps the commit that the run began on.
Values with_stored_commits(const Values& given, const Values& stored) {
  const Values words = path_words(given), pinned = with_revisions_of(stored, words);
  return pinned == words ? given : pinned;
}

}  // namespace

Settings settings_to_store(const Settings& given, RunConfig resolved) {
  if (!resolved.data.paths.empty() && resolved.data.split.empty())
    resolved.data.split = kDefaultSplit;
  FlagTable table;
  add_train_flags(table, resolved);
  Settings stored;
  for (const Flag& flag : table.flags()) {
    if (flag.stored != true || (flag.group == "FP8" && !resolved.fp8.gradient_type) ||
        (flag.group == kGrpoGroup && !resolved.data.examples.has_prompts()))
      continue;
    if (given.contains(flag.name)) {
      stored[flag.name] = anchored(flag, given.at(flag.name));
    } else if (flag.current && !flag.current().empty()) {
      stored[flag.name] = flag.current();
    }
  }
  // Stored even where it is the default, which tells this run from one of release 0.1.0.
  if (resolved.data.kind != DataKind::kExamples && !stored.contains("--legacy-documents"))
    stored[resolved.data.marks == DocumentMarks::kEndOnly ? "--no-bos" : "--add-bos"];
  return stored;
}

Settings upgraded_settings(Settings stored) {
  // A checkpoint that names no precision is in fp32.
  if (!stored.contains("--bf16") && !stored.contains("--fp16")) stored["--fp32"];
  stored.try_emplace("--weight-decay-on", Values{"matrices"});
  if (stored_document_marks(stored) == DocumentMarks::kFirstRelease) stored["--legacy-documents"];
  if (const auto kind = stored.find("--data-kind");
      kind != stored.end() && kind->second == Values{"examples"} &&
      stored.try_emplace("--examples-version", Values{"1"}).second) {
    stored["--holdout"] = {"tail"};
    stored["--long-examples"] = {"truncate"};
  }
  return stored;
}

Settings resumed_settings(const Settings& given, Settings stored) {
  stored = upgraded_settings(std::move(stored));
  RunConfig defaults;
  FlagTable table;
  add_train_flags(table, defaults);
  std::set<std::string> settled;
  for (const Flag& flag : table.flags()) {
    if (given.contains(flag.name)) settled.insert(flag.topic);
  }

  for (const auto& entry : stored) {
    if (std::ranges::count(table.flags(), entry.first, &Flag::name) > 0) continue;
    refuse(
        "the checkpoint was trained with {}, which this build does not know; upgrade Megalith, or "
        "add --finetune to take only its weights",
        spelt(entry.first, entry.second));
  }

  // --split belongs to --data-path, and goes when that is replaced by per-split paths.
  if (settled.contains("data") && !given.contains("--data-path"))
    settled.insert({"--split", "--held-out-data-path"});

  Settings settings = given;
  Values taken, added, dropped;
  for (const Flag& flag : table.flags()) {
    if (flag.stored != true) continue;
    const auto old = stored.find(flag.name);
    const auto now = settings.find(flag.name);
    const bool had = old != stored.end(), has = now != settings.end();
    if (had && has && flag.topic == "data")
      now->second = with_stored_commits(now->second, old->second);
    // Each split's own data is replaced alone.
    const bool is_other_split = !has && std::ranges::count(kSplitFlags, flag.name) > 0 &&
                                !given.contains("--data-path") && !given.contains("--mock-data");
    if (had && (!settled.contains(flag.topic) || is_other_split)) {
      settings.insert(*old);
      if (!flag.current || !same_values(flag.current(), old->second)) {
        taken.push_back(spelt(flag.name, old->second));
      }
    } else if (!(had && has && same_values(old->second, anchored(flag, now->second)))) {
      if (had) dropped.push_back(spelt(flag.name, old->second));
      if (has) added.push_back(spelt(flag.name, now->second));
    }
  }
  if (!taken.empty()) info("from the checkpoint: {}", join(taken, " "));
  if (!added.empty()) {
    warn_of("resume-differs", "this run differs from the one that it resumes: it has {}{}",
            join(added, " "), dropped.empty() ? "" : " in place of " + join(dropped, " "));
  }
  return settings;
}

}  // namespace megalith
