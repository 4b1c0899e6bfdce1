#include "checkpoint/save.h"

#include <fcntl.h>

#include <cerrno>
#include <cstdio>
#include <list>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/load.h"
#include "checkpoint/transfer.h"

namespace megalith {
namespace {

// Hidden, and never taken for a checkpoint. The lock makes any that we find ours to remove.
constexpr std::string_view kSaving = ".megalith-saving", kDeleting = ".megalith-deleting";

int64_t checkpoint_bytes(const Model& model) {
  const DType type = model.params().type();
  return model.params().table().count() * (12 + (type == DType::kF32 ? 0 : size_of(type)));
}

// Files in a new folder, with their digests and one progress bar.
class FolderWriter {
 public:
  FolderWriter(fs::path folder, int64_t bytes)
      : folder_(std::move(folder)), progress_("saving", bytes, {.bytes = true}) {
    make_folders(folder_);
  }

  ByteSink open(const std::string& name) {
    File& file = files_.emplace_back(File{FileWriter(folder_ / name), {}});
    return [this, &file](std::string_view bytes) {
      file.writer.write(bytes);
      file.digester.add(bytes);
      progress_.update(written_ += std::ssize(bytes));
    };
  }

  std::map<std::string, FileDigest> tensor_digests() const {
    std::map<std::string, FileDigest> digests;
    for (const File& file : files_) {
      const fs::path& path = file.writer.path();
      if (path.extension() == ".safetensors") digests[path.filename()] = file.digester.digest();
    }
    return digests;
  }

  void sync() {
    for (File& file : files_) file.writer.sync();
    sync_folder(folder_);
  }

 private:
  struct File {
    FileWriter writer;
    Digester digester;
  };
  fs::path folder_;
  Progress progress_;
  int64_t written_ = 0;
  std::list<File> files_;
};

void write_checkpoint(const fs::path& folder, SaveFolder::Contents& contents) {
  const Model& model = contents.model;
  const ParamStore& params = model.params();
  FolderWriter writer(folder, checkpoint_bytes(model));
  Transfer transfer(model.workspace());

  const auto add = [&](std::vector<TensorToWrite>& list, const std::string& family, Role role,
                       const std::string& prefix) {
    for (const NamedTensor& layout : name_tensors(family, model.spec(), params.table())) {
      const ConstTensor source = params.logical(layout.param, role);
      const Shape shape = layout.shape(params.table());
      std::vector<int64_t> sizes{shape.rows(), shape.columns()};
      sizes.resize(shape.rank());
      list.push_back({prefix + layout.name, source.type(), sizes,
                      [&transfer, source, layout](const ByteSink& sink) {
                        transfer.download(source, layout, sink);
                      }});
    }
  };
  std::vector<TensorToWrite> weights, optimizer;
  add(weights, contents.config.family, Role::kWeight, "");
  for (const auto& [role, prefix] : kOptimizerTensors) {
    if (role == Role::kMaster && params.type() == DType::kF32) continue;
    add(optimizer, "megalith", role, std::string(prefix) + ".");
  }

  const auto open = [&](const std::string& name) { return writer.open(name); };
  write_tensor_files("model", weights, open);
  write_tensor_files("optimizer", optimizer, open);
  open("config.json")(saved_config_text(contents.config, params.type()));
  for (const auto& [name, bytes] : contents.side_files) open(name)(bytes);
  contents.manifest.files = writer.tensor_digests();
  open(std::string(kManifestName))(manifest_text(contents.manifest));
  writer.sync();
}

}  // namespace

SaveFolder::SaveFolder(fs::path root) : root_(std::move(root)) {
  if (fs::exists(root_ / "config.json")) {
    refuse("--save {} is a model's own folder; choose a new folder for this run", root_.string());
  }
  make_folders(root_);
  auto lock = try_lock(root_ / ".megalith-lock");
  if (!lock)
    refuse("another run is saving to {}; stop it, or choose another --save", root_.string());
  lock_ = std::move(*lock);
}

void SaveFolder::claim(const fs::path& resumed, int64_t iteration) const {
  const bool continues = !resumed.empty() && fs::equivalent(resumed / "..", root_);
  if (!continues && latest_checkpoint(root_)) {
    refuse(
        "--save {0} already holds checkpoints; use --load {0} (without --finetune) to continue "
        "that run, or choose another folder",
        shell_quoted(root_.string()));
  }
  Values later;
  for (const int64_t other : iteration_folders(root_)) {
    if (other <= iteration) continue;
    const fs::path folder = iteration_folder(root_, other);
    if (!fs::exists(folder / kManifestName)) {
      refuse("{} is in this run's way and has no {}; move it, or choose another --save",
             folder.string(), kManifestName);
    }
    later.push_back(folder.filename());
  }
  if (!later.empty()) {
    warn("{} holds later checkpoints, which a save at the same iteration replaces: {}",
         root_.string(), join(later, ", "));
  }
  for (const fs::path& entry : fs::directory_iterator(root_)) {
    const std::string name = entry.filename();
    const bool half_pointer = name.starts_with(kLatestName) && name.ends_with(".partial");
    if (name == kSaving || name == kDeleting || half_pointer) fs::remove_all(entry);
  }
}

void SaveFolder::check_room(const Model& model) const {
  std::error_code unknown;
  const uintmax_t free = fs::space(root_, unknown).available;
  if (unknown || free >= uintmax_t(checkpoint_bytes(model))) return;
  throw Error(Status::kRefused, cause::kDiskFull,
              fmt::format("a checkpoint takes {} and the disk of --save {} has {} free; free some "
                          "space or choose another disk",
                          human_bytes(checkpoint_bytes(model)), root_.string(),
                          human_bytes(int64_t(free))));
}

fs::path SaveFolder::save(Contents contents) const {
  const int64_t iteration = contents.manifest.state.iteration;
  const fs::path saving = root_ / kSaving;
  fs::path folder = iteration_folder(root_, iteration);
  try {
    write_checkpoint(saving, contents);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(saving, ignored);  // On a full disk, gives the space back.
    throw;
  }
  if (fs::exists(folder / kManifestName)) {
    // A run that went back to an earlier checkpoint, or was killed before it could name this one.
    // An exchange leaves no moment without the folder, where the file system can do it.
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
  write_file_atomically(root_ / kLatestName, std::to_string(iteration));
  return folder;
}

void SaveFolder::prune(int64_t iteration, int64_t keep) const {
  std::vector<int64_t> iterations = saved_iterations(root_);
  std::erase_if(iterations, [&](int64_t other) { return other > iteration; });
  for (int64_t i = 0; i + keep < std::ssize(iterations); ++i) {
    discard(iteration_folder(root_, iterations[i]));
  }
}

// Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
void SaveFolder::discard(const fs::path& folder) const {
  const fs::path deleting = root_ / kDeleting;
  if (rename(folder.c_str(), deleting.c_str()) != 0) fail_on_file("delete", folder, errno);
  fs::remove_all(deleting);
}

}  // namespace megalith
