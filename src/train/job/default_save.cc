#include "train/job/default_save.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/log.h"
#include "base/os/environment.h"
#include "base/strings.h"
#include "checkpoint/disk.h"
#include "train/job/disk_forecast.h"
#include "train/job/job.h"

namespace megalith {
namespace {

constexpr std::string_view kRunFolderPrefix = "megalith-train-";

// The current folder, the home folder and the temporary one. A place that is not set is left out,
// so ranks may have different lists.
std::vector<fs::path> places_to_save() {
  const Environment env = current_environment();
  std::vector<fs::path> places{""};
  if (const auto home = text_variable(env, "HOME")) places.emplace_back(*home);
  places.emplace_back(text_variable(env, "TMPDIR").value_or("/tmp"));
  return places;
}

// Runs that start together get different folders. In a place that anyone can write to, such as
// /tmp, only the owner can read it.
fs::path make_run_folder(const fs::path& place) {
  std::error_code unseen;
  const bool is_public =
      (fs::status(place / ".", unseen).permissions() & fs::perms::others_write) != fs::perms::none;
  while (true) {
    fs::path folder = unused_path(place / kRunFolderPrefix);
    if (mkdir(folder.c_str(), is_public ? 0700 : 0777) == 0) return folder;
    if (errno != EEXIST) fail_on_file("create the folder", folder, errno);
  }
}

// On a disk with no room for Adam's moments, the weights are still worth keeping.
void fit_checkpoints_to_disk(Job& job) {
  try {
    require_disk_space_for_checkpoints(job);
  } catch (const Error&) {
    job.config.skip_saving_optimizer = true;
    require_disk_space_for_checkpoints(job);
  }
}

}  // namespace

DefaultSave::DefaultSave(Job& job) {
  RunConfig& config = job.config;
  if (!config.keep_last && config.save_iterations.empty()) config.keep_last = 1;
  const bool skips_optimizer = config.skip_saving_optimizer;
  const bool trains = job.purpose == Job::Purpose::kTrain;
  const auto from_first = [&](const std::string& text) {
    return trains ? job.world.gather(text)[0] : text;
  };
  const std::vector<fs::path> places = places_to_save();
  std::optional<Error> first_fault;
  for (size_t i = 0, count = std::stoul(from_first(std::to_string(places.size()))); i < count;
       ++i) {
    job.destination.reset();
    remove_if_unused();
    config.skip_saving_optimizer = skips_optimizer;
    std::string cause, fault;
    try {
      if (job.world.rank() == 0) settle_in(places[i], job);
    } catch (const Error& error) {
      cause = error.cause(), fault = error.what();
    }
    try {
      if (fault = from_first(fault); !fault.empty()) {
        cause = from_first(cause);
        throw SharedError(Error(Status::kRefused,
                                cause == cause::kDiskFull ? cause::kDiskFull : cause::kReadOnlyFs,
                                fault));
      }
      if (!trains) return;
      config.save = from_first(config.save);
      config.skip_saving_optimizer = from_first(config.skip_saving_optimizer ? "no" : "") == "no";
      if (job.world.rank() > 0) job.destination.emplace(config.save, job.world);
      job.destination->require_shared();
    } catch (const SharedError& error) {
      if (!first_fault) first_fault = error;
      continue;
    }
    if (first_fault) {
      warn_of("setting-replaced", "the run cannot be kept in the current folder: {}",
              first_fault->what());
    }
    info("there is no --save, so the run is kept in {}{}; --no-save keeps nothing", config.save,
         config.skip_saving_optimizer == skips_optimizer
             ? ""
             : ", without Adam's moments, for which the disk has no room");
    return;
  }
  job.destination.reset();
  remove_if_unused();
  throw SharedError(Error(
      Status::kRefused, first_fault->cause(),
      fmt::format("there is no --save, and the current, home and temporary folders cannot keep the "
                  "run; add --save DIR, or --no-save to keep nothing. In the current one: {}",
                  first_fault->what())));
}

void DefaultSave::settle_in(const fs::path& place, Job& job) {
  const fs::path here = place / ".";
  if (access(here.c_str(), W_OK | X_OK) != 0) fail_on_file("write to", here, errno);
  job.config.save = unused_path(place / kRunFolderPrefix);
  fit_checkpoints_to_disk(job);
  if (job.purpose != Job::Purpose::kTrain) return;
  job.config.save = created_ = make_run_folder(place);
  job.destination.emplace(created_, job.world);
}

// Its lock and the like are hidden files. Anything else may be the user's.
void DefaultSave::remove_if_unused() {
  const auto is_hidden = [](const std::string& name) { return name.starts_with('.'); };
  std::error_code ignored;
  if (!created_.empty() && std::ranges::all_of(names_in(created_), is_hidden))
    fs::remove_all(created_, ignored);
  created_.clear();
}

}  // namespace megalith
