#include "checkpoint/native/save.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/disk.h"
#include "checkpoint/locate.h"
#include "checkpoint/peft/adapter_base.h"

namespace megalith {
namespace {

// Hidden, and never taken for a checkpoint. While we hold the lock, any such folder is a leftover
// that is safe to remove.
constexpr std::string_view kSaving = ".megalith-saving", kDeleting = ".megalith-deleting";
constexpr std::string_view kProbe = ".megalith-probe-", kLockName = ".megalith-lock";
constexpr std::string_view kBestName = "best", kJobName = ".megalith-job";

[[noreturn]] void refuse_busy(const fs::path& root) {
  refuse("another run is saving to {}; stop it, or choose another --save", root.string());
}

// A lock on this machine that outlives the folder: a name among Linux's abstract sockets. The
// parent's inode tells apart two containers that have one path for different folders.
Descriptor lock_name(const fs::path& root, bool read_only) {
  const fs::path folder = fs::canonical(root);
  struct stat parent {};
  stat(folder.parent_path().c_str(), &parent);
  const std::string place = fmt::format("{} {} {}", parent.st_dev, parent.st_ino, folder.string());
  sockaddr_un address{.sun_family = AF_UNIX};
  ("megalith-save-" + FileDigest::of(place).xxh3)
      .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  Descriptor name(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const auto* named = reinterpret_cast<const sockaddr*>(&address);
  if (read_only ? connect(name.get(), named, sizeof address) == 0
                : bind(name.get(), named, sizeof address) != 0 && errno == EADDRINUSE)
    refuse_busy(root);
  return name;
}

// A name is never used twice, as another node's file cache might resolve it to the renamed folder.
fs::path staging_folder(const fs::path& root, int64_t iteration) {
  return root / fmt::format("{}-{}", kSaving, iteration);
}

// A plain resume takes its flags from the checkpoint, and the earlier one has the earlier flags.
void require_changes_again(const fs::path& damaged, const fs::path& whole, const Settings& given) {
  std::optional<Manifest> latest;
  try {
    latest = read_manifest(damaged, /*warns=*/false);
  } catch (const Error&) {
    // The damage is in the manifest, so its flags are lost.
  }
  if (!latest) return;
  const Manifest earlier = read_manifest(whole, /*warns=*/false).value();
  Values changed;
  for (const auto& [flag, values] : latest->settings) {
    if (flag == "--micro-batch-size" || flag == "--held-out-data-path" ||
        (earlier.settings.contains(flag) && earlier.settings.at(flag) == values))
      continue;
    if (given.contains(flag)) return;
    changed.push_back(flag);
  }
  if (changed.empty()) return;
  refuse(
      "{} is damaged, and the run changed {} after {}, the last whole checkpoint; repeat the "
      "command that made that change, or give --load {} to go on without it",
      damaged.string(), join(changed, ", "), whole.filename().string(),
      shell_quoted(whole.string()));
}

}  // namespace

SaveFolder::SaveFolder(fs::path root, World& world, bool read_only)
    : root_(std::move(root)), world_(world), read_only_(read_only) {
  if (!in_charge()) return;
  if (fs::exists(root_ / "config.json") || fs::exists(root_ / kAdapterConfigName)) {
    refuse("--save {} is a model's own folder; choose a new folder for this run", root_.string());
  }
  if (read_only && !fs::exists(fs::symlink_status(root_))) return;
  make_folders(root_);  // Refuses a file.
  name_lock_ = lock_name(root_, read_only);
  if (!read_only) {
    lock();
  } else if (is_locked(root_ / kLockName)) {
    refuse_busy(root_);
  }
}

// Again at each save, in case the folder has been removed, and its lock with it.
void SaveFolder::lock() const {
  const fs::path path = root_ / kLockName;
  if (struct stat held{};
      lock_ && fstat(lock_.get(), &held) == 0 && held.st_nlink > 0 && fs::exists(path))
    return;
  make_folders(root_);
  auto lock = try_lock(path);
  if (!lock) refuse_busy(root_);
  lock_ = std::move(*lock);
}

void SaveFolder::begin(const std::string& job_key) const {
  if (!in_charge()) return;
  write_small_files(root_, {{std::string(kJobName), job_key}});
  // A kill may have come between a save and its link, or the run may have gone back.
  if (const auto latest = latest_checkpoint(root_); latest && fs::exists(*latest / kManifestName))
    link(kLastName, iteration_of(*latest).value_or(0));
}

bool SaveFolder::was_begun_by(const fs::path& root, const std::string& job_key) {
  return peek_file(root / kJobName) == job_key;
}

void SaveFolder::set_aside_after(int64_t iteration, std::string_view prefix) const {
  if (!in_charge()) return;
  std::vector<int64_t> later = saved_iterations(root_);
  std::erase_if(later, [&](int64_t other) { return other <= iteration; });
  if (later.empty()) return;
  const fs::path aside = unused_path(root_ / prefix);
  make_folders(aside);
  // The latest checkpoint moves last. After a kill the "latest" file is then still valid, and the
  // next start finishes the move.
  std::error_code no_link;
  if (iteration_of(fs::read_symlink(root_ / kBestName, no_link)) > iteration)
    fs::rename(root_ / kBestName, aside / kBestName);
  for (const int64_t other : later) {
    if (other == later.back()) write_file_atomically(own_pointer(root_), std::to_string(iteration));
    fs::rename(iteration_folder(root_, other), iteration_folder(aside, other));
  }
  sync_folder(root_);
  info("the run goes back, so {} after iteration {} moved to {}",
       count_of(std::ssize(later), "checkpoint"), iteration, aside.string());
}

fs::path SaveFolder::skip_damaged(bool with_optimizer, const Settings& given) const {
  Values names;
  if (const auto latest = in_charge() ? latest_checkpoint(root_) : std::nullopt;
      latest && is_own_checkpoint(*latest)) {
    for (const int64_t iteration : saved_iterations(root_)) {
      if (iteration <= iteration_of(*latest)) names.push_back(std::to_string(iteration));
    }
  }
  // The ranks must agree, and another node's view of the folder may be stale.
  constexpr size_t kMostTried = 8;
  names.erase(names.begin(), names.end() - int64_t(std::min(names.size(), kMostTried)));
  names = words_of(world_.gather(join(names, " "))[0]);
  if (names.size() < 2) return {};

  Consensus consensus(world_);
  std::optional<SharedError> first_fault;
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    fs::path folder = iteration_folder(root_, std::stoll(*name));
    const auto verify = [&](int shift) -> std::optional<SharedError> {
      const OptimizerFiles optimizer = !with_optimizer ? OptimizerFiles::kIgnored
                                       : first_fault   ? OptimizerFiles::kRequired
                                                       : OptimizerFiles::kIfThere;
      const Partition share{(world_.rank() + shift) % world_.size(), world_.size()};
      try {
        consensus.together([&] { verify_checkpoint(folder, optimizer, share); });
      } catch (const SharedError& error) {
        return error;
      }
      return std::nullopt;
    };
    if (const std::optional<SharedError> error = verify(0)) {
      // One node's view may be stale, so a rank elsewhere must find damage too.
      if (error->cause() != cause::kCheckpointCorrupt || !verify(world_.size() / 2))
        return {};  // Loading will report it.
      if (!first_fault) first_fault = error;
      continue;
    }
    if (!first_fault) return folder;
    consensus.together([&] {
      if (in_charge())
        require_changes_again(iteration_folder(root_, std::stoll(names.back())), folder, given);
    });
    const std::string_view fault = first_fault->what();
    warn_of("odd-checkpoint", "the latest checkpoint is damaged, so the run goes back to {}: {}",
            folder.string(), fault.substr(0, fault.find("; ")));
    consensus.together([&] { set_aside_after(std::stoll(*name), "damaged-"); });
    return folder;
  }
  throw SharedError(first_fault.value());
}

void SaveFolder::claim(const fs::path& resumed, int64_t iteration) const {
  if (!in_charge() || !fs::exists(root_)) return;
  const bool continues = !resumed.empty() && is_checkpoint_in(resumed, root_);
  // Megatron's users often train in the folder that holds the `release` of a conversion.
  const auto latest = latest_checkpoint(root_);
  if (!continues && latest && latest->filename() != "release") {
    refuse(
        "--save {0} already holds checkpoints; use --load {0} (without --finetune, a new adapter, "
        "another --objective or a new stage of DMC) to continue that run, or choose another folder",
        shell_quoted(root_.string()));
  }
  const auto require_ours = [](const fs::path& folder) {
    if (fs::exists(folder / kManifestName)) return;
    refuse("{} is in this run's way and has no {}; move it, or choose another --save",
           folder.string(), kManifestName);
  };
  if (latest && iteration_of(*latest) > iteration) require_ours(*latest);
  for (const int64_t other : iteration_folders(root_)) {
    if (other <= iteration) continue;
    const fs::path folder = iteration_folder(root_, other);
    require_ours(folder);
    if (!fs::exists(base_marker(folder))) continue;
    refuse("{} is in this run's way, and an adapter needs it; choose another --save, or delete {}",
           folder.string(), base_marker(folder).string());
  }
  if (read_only_) return;
  std::vector<int64_t> unnamed_checkpoints;
  for (const fs::path& entry : fs::directory_iterator(root_)) {
    const std::string name = entry.filename();
    const bool half_pointer = name.ends_with(".partial") && (name.starts_with(kLatestName) ||
                                                             name.starts_with(kSecondLatestName));
    // A kill came between a checkpoint's rename and its naming. This run will save it again.
    if (const auto unnamed = half_pointer ? parse_integer(peek_file(entry)) : std::nullopt;
        unnamed > iteration && (!latest || unnamed > iteration_of(*latest)))
      unnamed_checkpoints.push_back(*unnamed);
    if (name.starts_with(kSaving) || name == kDeleting || name.starts_with(kProbe) ||
        half_pointer || (name.starts_with("curves.svg.") && name.ends_with(".partial")))
      fs::remove_all(entry);
  }
  for (const int64_t unnamed : unnamed_checkpoints) remove(unnamed);
}

void SaveFolder::require_shared() const {
  if (world_.size() == 1) return;
  std::string probe;
  if (in_charge()) {
    probe = fmt::format("{}{:x}", kProbe, std::random_device()());
    FileWriter(root_ / probe).sync();
  }
  probe = world_.gather(probe)[0];
  // A network file system may take a moment to show a new file.
  std::error_code unseen;
  for (const Stopwatch clock; !fs::exists(root_ / probe, unseen) && clock.seconds() < 5;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const fs::directory_iterator refresh(root_, unseen);
  }
  const Values blind = world_.gather(fs::exists(root_ / probe, unseen) ? "" : fs::absolute(root_));
  if (in_charge()) fs::remove(root_ / probe);
  const auto first = std::ranges::find_if(blind, [](const auto& path) { return !path.empty(); });
  if (first == blind.end()) return;
  throw SharedError(Error(
      Status::kRefused, cause::kPathNotShared,
      fmt::format("rank {} does not see in {} a file that rank 0 wrote to its --save; the ranks "
                  "write one checkpoint together, so choose a folder that all the nodes share",
                  first - blind.begin(), *first)));
}

bool SaveFolder::is_lock_shared() const {
  return Consensus(world_).vote(in_charge() || is_locked(root_ / kLockName)) == world_.size();
}

void SaveFolder::keep_private(std::string_view name) const {
  const fs::path path = root_ / ".gitignore";
  const std::string rule = fmt::format("\n/{}\n", name);
  if (in_charge() && !contains(peek_file(path), rule))
    FileWriter(path, FileWriter::Mode::kAppend).write(rule);
}

void SaveFolder::write_private(std::string_view name, const std::string& contents) const {
  if (!in_charge() || contents.empty() || peek_file(root_ / name) == contents) return;
  make_folders(root_);
  keep_private(name);
  write_file_atomically(root_ / name, contents);
}

fs::path SaveFolder::save(CheckpointContents contents, ShardGatherer& gatherer,
                          Consensus& consensus, const std::function<bool()>& is_wanted) const {
  const int64_t iteration = contents.manifest.state.iteration;
  const auto clear = [&] {
    if (std::error_code ignored; in_charge())
      fs::remove_all(staging_folder(root_, iteration), ignored);
  };
  consensus.together([&] {
    if (in_charge()) lock();
  });
  try {
    write_checkpoint(staging_folder(root_, iteration), std::move(contents), gatherer, consensus);
  } catch (const SharedError&) {
    clear();  // Gives a full disk its space back.
    throw;
  }
  if (!is_wanted()) {
    clear();
    return {};
  }
  consensus.together([&] {
    if (in_charge()) publish(iteration);
  });
  return iteration_folder(root_, iteration);
}

void SaveFolder::publish(int64_t iteration) const {
  const fs::path saving = staging_folder(root_, iteration),
                 folder = iteration_folder(root_, iteration);
  // Begun first, so that the next start can tell a kill here from a user's edit of the file.
  AtomicFile pointer(own_pointer(root_));
  pointer.write(std::to_string(iteration));
  if (fs::exists(folder / kManifestName)) {
    // The folder exists if a run saves a step again, or was killed before it named this one as the
    // latest. An atomic exchange replaces it without a gap, where the file system supports that.
    if (renameat2(AT_FDCWD, saving.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) == 0) {
      discard(saving);
    } else {
      discard(folder);
    }
  }
  if (fs::exists(saving) && rename(saving.c_str(), folder.c_str()) != 0) {
    fail_on_file("move the new checkpoint to", folder, errno);
  }
  sync_folder(root_);
  pointer.commit();
  link(kLastName, iteration);
}

bool SaveFolder::link(std::string_view name, int64_t iteration) const {
  const fs::path path = root_ / name, fresh = root_ / fmt::format("{}-{}", kSaving, name);
  // A copy of the run may have followed the link.
  if (const auto status = fs::symlink_status(path); fs::exists(status) && !fs::is_symlink(status)) {
    const fs::path aside = unused_path(root_ / "replaced-");
    make_folders(aside);
    fs::rename(path, aside / name);
    info("{} was {}, and has moved to {}", path.string(),
         fs::is_directory(status) ? "a folder" : "a file", aside.string());
  }
  if (symlink(iteration_folder("", iteration).c_str(), fresh.c_str()) != 0 ||
      rename(fresh.c_str(), path.c_str()) != 0) {
    if (unlinked_.emplace(name).second) {
      warn_of("odd-checkpoint",
              "{} cannot be made a link ({}), so the {} checkpoint has only its own name",
              path.string(), std::strerror(errno), name);
    }
    unlink(fresh.c_str());
    return false;
  }
  sync_folder(root_);
  return true;
}

fs::path SaveFolder::mark_best(int64_t iteration) const {
  return !in_charge() || link(kBestName, iteration) ? root_ / kBestName
                                                    : iteration_folder(root_, iteration);
}

void SaveFolder::remove(int64_t iteration) const {
  const fs::path folder = iteration_folder(root_, iteration);
  if (in_charge() && fs::exists(folder / kManifestName) && !fs::exists(base_marker(folder)))
    discard(folder);
}

void SaveFolder::prune(int64_t iteration, int64_t keep, int64_t spared) const {
  if (!in_charge()) return;
  std::vector<int64_t> iterations = saved_iterations(root_);
  std::erase_if(iterations, [&](int64_t other) { return other > iteration; });
  std::error_code no_link;
  const std::optional<int64_t> linked = iteration_of(fs::read_symlink(root_ / kBestName, no_link));
  for (int64_t i = 0; i + keep < std::ssize(iterations); ++i) {
    if (iterations[i] != spared && iterations[i] != linked) remove(iterations[i]);
  }
}

// Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
void SaveFolder::discard(const fs::path& folder) const {
  const fs::path deleting = root_ / kDeleting;
  if (rename(folder.c_str(), deleting.c_str()) != 0) fail_on_file("delete", folder, errno);
  fs::remove_all(deleting);
}

}  // namespace megalith
