#include "checkpoint/dmc.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/native/run_folder.h"
#include "io/json.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

constexpr const char* kDmcFile = "dmc.json";
constexpr std::array kDmcArguments{"dmc_cr", "dmc_window_size", "dmc_init_val", "dmc_temp"};

// The value of dmc_is_stage_one in our own checkpoints, until that stage has cleared its rows.
constexpr const char* kUnfinished = "Unfinished";

struct Verdict {
  bool on;
  std::string why;
};

std::string stored(const Checkpoint& checkpoint, const std::string& name) {
  if (const fs::path path = checkpoint.side_file(kDmcFile); file_is_present(path)) {
    const Json json = parse_json(read_bytes(path), path);
    return JsonObject(json, path.string()).get<std::string>(name, "");
  }
  const auto found = checkpoint.arguments().find(name);
  return found == checkpoint.arguments().end() || found->second == "None" ? "" : found->second;
}

bool is_from_stage_one(const Checkpoint& checkpoint) {
  return has_had_dmc_stage_one(checkpoint) || stored(checkpoint, "dmc_is_stage_one") == kUnfinished;
}

Verdict from_arguments(const Checkpoint& checkpoint) {
  if (is_from_stage_one(checkpoint)) {
    return {false, "its arguments show DMC's first stage, which learns no merging"};
  }
  for (const std::string name : kDmcArguments) {
    if (const std::string value = stored(checkpoint, name); !value.empty()) {
      return {true, fmt::format("the checkpoint's arguments have {} = {}", name, value)};
    }
  }
  return {false, "the checkpoint's arguments show none"};
}

bool named_for_dmc(const fs::path& name) {
  const auto says = [](const fs::path& path) {
    return contains(lower_case(path.filename()), "dmc");
  };
  if (says(name)) return true;
  return fs::exists(name) &&
         std::ranges::any_of(enclosing_folders(fs::is_directory(name) ? name : name.parent_path()),
                             says);
}

}  // namespace

std::optional<Dmc> choose_dmc(const DmcFlags& flags, const Checkpoint& checkpoint,
                              const std::string& name) {
  if (flags.on && flags.off) refuse("--dmc and --no-dmc exclude each other; keep one");
  const Verdict shown = from_arguments(checkpoint);
  const Verdict verdict = flags.on    ? Verdict{true, "--dmc"}
                          : flags.off ? Verdict{false, "--no-dmc"}
                                      : shown;
  if (!verdict.on) {
    if (flags.off || checkpoint.format().starts_with("Megatron"))
      info("DMC: off ({})", verdict.why);
    if (flags.window || flags.offset) {
      warn_of("no-effect",
              "--dmc-window-size and --dmc-init-val have no effect while DMC is off; add --dmc");
    }
    if (!flags.off && stored(checkpoint, "dmc_is_stage_one").empty() && named_for_dmc(name)) {
      warn_of(
          "doubtful-setting",
          "only the name of {} suggests DMC, so it is off; if the model was trained for it, add "
          "--dmc",
          name);
    }
    return std::nullopt;
  }

  if (const std::string_view lack = why_not_dmc(checkpoint.config().spec); !lack.empty())
    refuse("{} has {}, for which DMC is not defined; use --no-dmc", name, lack);
  Dmc dmc;
  if (const std::string value = stored(checkpoint, "dmc_window_size");
      !value.empty() && !flags.window) {
    dmc.window = integer_value("the checkpoint's --dmc-window-size", value, kDmcWindows);
  }
  if (const std::string value = stored(checkpoint, "dmc_init_val");
      !value.empty() && !flags.offset) {
    dmc.offset = float(real_value("the checkpoint's --dmc-init-val", value, kDmcOffsets));
  }
  dmc = {float(flags.offset.value_or(dmc.offset)), flags.window.value_or(dmc.window)};
  info("DMC: on ({}), with a window of {} and an offset of {}", verdict.why, dmc.window,
       dmc.offset);
  if (!shown.on && !named_for_dmc(name)) {
    warn_of("doubtful-setting",
            "nothing shows that {} was trained for DMC; if it was not, its text will be worse",
            name);
  }
  return dmc;
}

bool was_trained_for_dmc(const Checkpoint& checkpoint) { return from_arguments(checkpoint).on; }

bool has_had_dmc_stage_one(const Checkpoint& checkpoint) {
  return stored(checkpoint, "dmc_is_stage_one") == "True";
}

std::map<std::string, std::string> dmc_arguments(const Checkpoint& checkpoint) {
  std::map<std::string, std::string> arguments;
  for (const std::string name : kDmcArguments) {
    if (const std::string value = stored(checkpoint, name); !value.empty()) arguments[name] = value;
  }
  if (is_from_stage_one(checkpoint))
    arguments["dmc_is_stage_one"] = stored(checkpoint, "dmc_is_stage_one");
  return arguments;
}

void warn_of_dmc(const Checkpoint& checkpoint, std::string_view consequence) {
  if (!was_trained_for_dmc(checkpoint)) return;
  warn_of("doubtful-setting", "{} was trained for Dynamic Memory Compression, {}",
          checkpoint.folder().string(), consequence);
}

void add_dmc_file(const Checkpoint& checkpoint, std::map<std::string, std::string>& files) {
  if (const auto arguments = dmc_arguments(checkpoint); !arguments.empty())
    files[kDmcFile] = dump_json(arguments, 2) + "\n";
}

std::pair<std::string, std::string> dmc_file(const DmcRecipe& recipe, int64_t steps_done) {
  Json json = {{"dmc_cr", fmt::to_string(recipe.ratio)},
               {"dmc_window_size", fmt::to_string(recipe.settings.window)},
               {"dmc_init_val", fmt::to_string(recipe.settings.offset)},
               {"dmc_temp", fmt::to_string(recipe.temperature)}};
  if (steps_done <= recipe.fade_end && recipe.fade_end > 0)
    json["dmc_is_stage_one"] = steps_done < recipe.fade_end ? kUnfinished : "True";
  return {kDmcFile, dump_json(json, 2) + "\n"};
}

void report(const Compression& compression) {
  info("compression: {:.2f}x; by layer: {:.2f}", compression.overall(),
       fmt::join(compression.by_layer(), " "));
}

}  // namespace megalith
