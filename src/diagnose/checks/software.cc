// Libraries, build locks, and the command line of another program.
#include <re2/re2.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "backend/gpu_loader.h"
#include "base/error.h"
#include "base/strings.h"
#include "diagnose/checks/checks.h"

namespace megalith {
namespace {

std::vector<fs::path> library_path(const Node& node) {
  std::vector<fs::path> folders;
  for (const std::string& folder : split(node.variable("LD_LIBRARY_PATH"), ':')) {
    if (!folder.empty()) folders.push_back(fs::absolute(folder));
  }
  return folders;
}

// The loader's search, roughly, after LD_LIBRARY_PATH.
std::vector<fs::path> system_path(const Node& node) {
  std::vector<fs::path> folders;
  for (const std::string& file : node.list("/etc/ld.so.conf.d")) {
    for (const std::string& line : words_of(node.read("/etc/ld.so.conf.d/" + file))) {
      if (line.starts_with('/')) folders.emplace_back(line);
    }
  }
  folders.insert(folders.end(), {"/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu",
                                 "/usr/lib64", "/usr/lib"});
  return folders;
}

struct LibraryCopy {
  fs::path path;
  std::string real_name;  // "libnccl.so.2.21.5", where links lead.
  uintmax_t bytes = 0;
};

// The distinct ones, in the order of the search.
std::vector<LibraryCopy> copies_of(const Node& node, const std::string& name,
                                   const std::vector<fs::path>& folders) {
  std::vector<LibraryCopy> copies;
  for (const fs::path& folder : folders) {
    std::error_code absent;
    const fs::path real = fs::canonical(node.locate(folder / name), absent);
    const LibraryCopy copy{folder / name, real.filename(),
                           absent ? 0 : fs::file_size(real, absent)};
    const auto is_same = [&](const LibraryCopy& other) {
      const bool both_named = other.real_name != name && copy.real_name != name;
      return other.bytes == copy.bytes && (!both_named || other.real_name == copy.real_name);
    };
    if (!absent && std::ranges::none_of(copies, is_same)) copies.push_back(copy);
  }
  return copies;
}

void check_libraries(const Node& node, const JobRequirements& needs, Findings& findings) {
  static const RE2 watched(
      R"(lib(?:nccl|cudnn|cublas|cublasLt|cudart|fabric|ibverbs)\.so\.\d+|libnccl-net\.so)");
  std::vector<fs::path> folders = library_path(node);
  std::set<std::string> names;
  for (const fs::path& folder : folders) {
    for (const std::string& name : node.list(folder)) {
      if (RE2::FullMatch(name, watched)) names.insert(name);
    }
  }
  std::ranges::copy(system_path(node), std::back_inserter(folders));
  const auto shown = [](const LibraryCopy& copy) {
    return copy.path.string() +
           (copy.path.filename() == copy.real_name ? "" : " (" + copy.real_name + ")");
  };
  const std::string id(cause::kDependencyMismatch);
  for (const std::string& name : names) {
    const std::vector<LibraryCopy> copies = copies_of(node, name, folders);
    if (copies.size() < 2) continue;
    findings.push_back({.cause = id,
                        .evidence = fmt::format("two copies of {} differ: {} hides {}", name,
                                                shown(copies[0]), shown(copies[1])),
                        .fix = fmt::format("Keep the one that the job was built for. For the "
                                           "second, take {} out of `LD_LIBRARY_PATH`.",
                                           copies[0].path.parent_path().string()),
                        .likely = true});
  }
  if (node.gpus().devices.empty()) return;

  static const RE2 nccl_version(R"(libnccl\.so\.2\.(\d+)\.\d+)");
  constexpr int kOldestNccl = 26;
  folders.insert(folders.begin() + std::ssize(library_path(node)), nvidia_wheels() / "nccl/lib");
  const std::vector<LibraryCopy> nccl = copies_of(node, "libnccl.so.2", folders);
  if (int minor = 0; needs.program == JobRequirements::Program::kMegalith &&
                     needs.may_have_peers() && !needs.over_gloo && !nccl.empty() &&
                     RE2::FullMatch(nccl[0].real_name, nccl_version, &minor) &&
                     minor < kOldestNccl) {
    findings.push_back(
        {.cause = id,
         .evidence = fmt::format("{} is older than NCCL 2.{}", shown(nccl[0]), kOldestNccl),
         .fix = "Put a newer NCCL first on `LD_LIBRARY_PATH`."});
  }
  const int driver = node.gpus().cuda_version / 1000;
  const auto has_runtime = [&](int major) {
    return !copies_of(node, fmt::format("libcudart.so.{}", major), folders).empty();
  };
  if (needs.program == JobRequirements::Program::kOther && driver > 0 && has_runtime(driver + 1) &&
      !has_runtime(driver)) {
    findings.push_back(
        {.cause = std::string(cause::kDriverTooOld),
         .evidence = fmt::format("driver {} runs CUDA {}, and the runtime on the path is CUDA {}",
                                 node.driver_version(), driver, driver + 1),
         .likely = true});
  }
}

// Recent PyTorch locks with flock, and may leave a harmless file beside what it has built. The
// older lock is made with no mode given, and so is executable.
bool is_harmless(const Node& node, const fs::path& lock) {
  const auto is_built = [](const std::string& name) { return name.ends_with(".so"); };
  return access(node.locate(lock).c_str(), X_OK) != 0 &&
         std::ranges::any_of(node.list(lock.parent_path()), is_built);
}

void find_locks(const Node& node, const fs::path& folder, int depth, std::set<fs::path>& locks) {
  std::error_code absent;
  if (fs::is_regular_file(node.locate(folder / "lock"), absent))
    locks.insert((folder / "lock").lexically_normal());
  if (depth == 0) return;
  for (const std::string& name : node.list(folder))
    find_locks(node, folder / name, depth - 1, locks);
}

void check_build_locks(const Node& node, const JobRequirements& needs, Findings& findings) {
  const auto or_else = [&](const char* name, const std::string& otherwise) {
    return text_variable(node.environment(), name).value_or(otherwise);
  };
  const std::string cache = or_else("XDG_CACHE_HOME", node.variable("HOME") + "/.cache");
  std::set<fs::path> locks, sources{fs::current_path()};
  find_locks(node, fs::absolute(or_else("TORCH_EXTENSIONS_DIR", cache + "/torch_extensions")), 2,
             locks);
  if (!node.is_live()) find_locks(node, "/root/.cache/torch_extensions", 2, locks);
  for (const std::string& word : needs.command) {
    if (word.ends_with(".py")) sources.insert(fs::absolute(word).parent_path());
  }
  for (const fs::path& source : sources) {
    for (const char* build :
         {"megatron/fused_kernels/build", "megatron/legacy/fused_kernels/build"})
      find_locks(node, source / build, 0, locks);
  }
  for (const fs::path& lock : locks) {
    std::error_code absent;
    const fs::path real = node.is_live() ? fs::canonical(lock, absent) : lock;
    if (!is_harmless(node, lock) && holders_of(node, real.native()).empty())
      findings.push_back(stale_lock(lock));
  }
}

void check_command(const Node& node, const std::vector<std::string>& words, Findings& findings) {
  const auto has_word = [&](std::string_view word) { return std::ranges::count(words, word) > 0; };
  const auto is_mpis = [](const auto& variable) {
    return variable.first.starts_with("PMI") || variable.first.starts_with("OMPI_COMM");
  };
  if (has_word("--tp-comm-overlap") && !has_word("--tp-comm-bootstrap-backend") &&
      !has_word("train") && !has_word("mpirun") && !has_word("srun") &&
      std::ranges::none_of(node.environment(), is_mpis)) {
    findings.push_back(
        {.cause = std::string(cause::kMpiBootstrapMissing),
         .evidence = "the command has --tp-comm-overlap, and no MPI launcher has set its variables",
         .likely = true});
  }
  for (size_t i = 0; i + 3 < words.size(); ++i) {
    if (!words[i].ends_with("sh") || words[i + 1] != "-c" || !contains(words[i + 2], "$@") ||
        !words[i + 3].starts_with("--")) {
      continue;
    }
    findings.push_back(
        {.cause = std::string(cause::kCheckpointNotLoaded),
         .evidence = fmt::format("the shell takes {} as its own name, $0, so the job never sees it",
                                 words[i + 3]),
         .fix = "Put `_` before it.",
         .likely = !words[i + 3].starts_with("--load")});
  }
}

}  // namespace

Finding stale_lock(const fs::path& lock) {
  return {.cause = std::string(cause::kStaleBuildLock),
          .evidence = fmt::format("no process on this node holds the build lock {}", lock.string()),
          .fix = fmt::format("Unless another node is building there, run `rm {}`.",
                             shell_quoted(("." / lock).string())),
          .likely = true};
}

void check_software(const Node& node, const JobRequirements& needs, Findings& findings) {
  if (!needs.on_cpu) check_libraries(node, needs, findings);
  if (needs.program == JobRequirements::Program::kMegalith) return;
  check_build_locks(node, needs, findings);
  check_command(node, needs.command, findings);
}

}  // namespace megalith
