// Memory, shared memory, open files and disks.
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "data/data_files.h"
#include "diagnose/checks/checks.h"

namespace megalith {
namespace {

// Megalith itself keeps nothing there, and NCCL only what passes between the ranks of a node.
void check_shared_memory(const Node& node, const JobRequirements& needs, Findings& findings) {
  constexpr int64_t kAdvised = 1 << 30, kContainerDefault = 64 << 20;
  if (needs.program == JobRequirements::Program::kMegalith && (needs.over_gloo || needs.ranks < 2))
    return;
  const std::optional<Space> space = node.shared_memory();
  if (!space || space->free >= kAdvised * 0.9) return;
  const bool is_full = space->total >= kAdvised;
  findings.push_back(
      {.cause = std::string(cause::kShmTooSmall),
       .evidence = fmt::format("/dev/shm has {} free of {}, and NCCL and data loaders want 1 GiB",
                               human_bytes(space->free), human_bytes(space->total)),
       .fix = is_full ? "See what fills it with `ls -lSh /dev/shm`, and delete what dead jobs left."
                      : "",
       .likely = space->free > kContainerDefault});
}

void check_memory(const Node& node, const JobRequirements& needs, Findings& findings) {
  const AvailableMemory room = available_memory_under(node.root());
  if (needs.host_bytes <= room.bytes) return;
  findings.push_back(
      {.cause = std::string(cause::kHostOom),
       .evidence = fmt::format(
           "the plan needs {} of memory for {}, and {} is free{}", human_bytes(needs.host_bytes),
           count_of(needs.ranks, "rank"), human_bytes(room.bytes),
           room.limit ? " under the cgroup's limit of " + human_bytes(*room.limit) : ""),
       .fix =
           fmt::format("Ask for more (Slurm: `--mem={0}G`; Docker: `--memory={0}g`), or choose a "
                       "layout that needs less: `megalith plan` shows each one's needs.",
                       (needs.host_bytes >> 30) * 11 / 10 + 2),
       .stops = true});
}

// Megalith and NCCL raise their soft limit to the hard one.
void check_open_files(const Node& node, const JobRequirements& needs, Findings& findings) {
  const auto limit = node.limit("open files");
  const int64_t ranks = int64_t{needs.ranks} * needs.nodes;
  const int64_t wanted = needs.program == JobRequirements::Program::kMegalith
                             ? 32 + 8 * ranks
                             : 1024 + 8 * (ranks - 1);
  if (!limit || limit->hard >= wanted) return;
  findings.push_back(
      {.cause = std::string(cause::kTooFewFiles),
       .evidence = fmt::format("a process may open {} files, and this job may need {}", limit->hard,
                               wanted),
       .likely = true});
}

// `path` is a file or a folder, and may not exist yet.
void check_writable(const fs::path& path, Findings& findings) {
  std::error_code unseen;
  fs::path nearest = fs::absolute(path);
  while (!fs::exists(nearest, unseen) && nearest != nearest.parent_path())
    nearest = nearest.parent_path();
  const bool is_new = nearest != fs::absolute(path);
  int fault = access((is_new ? nearest / "." : nearest).c_str(), W_OK) == 0 ? 0 : errno;
  // These let root in, and then take no new file.
  if (struct statfs disk{}; is_new && statfs(nearest.c_str(), &disk) == 0 &&
                            (disk.f_type == PROC_SUPER_MAGIC || disk.f_type == SYSFS_MAGIC))
    fault = EROFS;
  if (fault == 0) return;
  findings.push_back({.cause = std::string(cause::kReadOnlyFs),
                      .evidence = fmt::format("{} cannot be written ({}: {})", path.string(),
                                              nearest.string(), std::strerror(fault)),
                      .fix = "Choose a folder that you can write to, or mount this one read-write.",
                      .stops = true});
}

void check_inputs(const JobRequirements& needs, Findings& findings) {
  for (const fs::path& path : needs.inputs) {
    std::error_code unseen;
    if (fs::exists(path.string() + ".idx", unseen) ||
        fs::exists(path.string() + "_text_document.idx", unseen) || names_data(path))
      continue;
    findings.push_back({.cause = std::string(cause::kPathNotShared),
                        .evidence = fmt::format("{} does not exist on this node", path.string()),
                        .fix = "Correct the path, or mount the storage that holds it.",
                        .stops = true});
  }
}

}  // namespace

void check_resources(const Node& node, const JobRequirements& needs, Findings& findings) {
  check_shared_memory(node, needs, findings);
  check_memory(node, needs, findings);
  check_open_files(node, needs, findings);
  check_inputs(needs, findings);
  for (const fs::path& path : needs.outputs) check_writable(path, findings);
  if (!needs.save.empty()) check_writable(needs.save, findings);
}

}  // namespace megalith
