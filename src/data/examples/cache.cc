#include "data/examples/cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <thread>

#include "base/log.h"
#include "base/os/environment.h"
#include "base/progress.h"
#include "base/strings.h"
#include "base/version.h"
#include "data/examples/row_source.h"
#include "data/file_stamp.h"

namespace megalith {
namespace {

constexpr std::string_view kEntry = ".examples", kStamp = ".stamp";
constexpr int kMostThreads = 64;  // Only one thread reads at a time, so more would just wait.

std::string digest_of(std::string_view bytes) { return FileDigest::of(bytes).xxh3; }

// Everything that the tokens depend on, except the rows. That includes the build, since a fix may
// change ids.
std::string settings_of(const TokenizeJob& job) {
  const ExampleRules& rules = job.config.examples;
  std::vector<std::string> parts = {version(),
                                    job.encoder.identity(),
                                    fmt::format("{} {} {} {}", job.vocab_size, rules.version,
                                                rules.train_on_prompt, rules.has_preferences()),
                                    job.config.json_key,
                                    rules.prompt_key,
                                    rules.completion_key,
                                    rules.messages_key,
                                    rules.template_variables,
                                    rules.template_date};
  parts.insert(parts.end(), rules.ignored_fields.begin(), rules.ignored_fields.end());
  for (const fs::path& file : job.files)
    parts.push_back(partition_columns(file, job.path) + file.filename().string());
  return digest_of(join(parts, {"\0", 1}));
}

// Equal for processes that can open each other's files through /proc.
std::string node_key() {
  std::error_code unreadable;
  return fmt::format("{} {} {}", peek_file("/proc/sys/kernel/random/boot_id"),
                     fs::read_symlink("/proc/self/ns/pid", unreadable).string(), getuid());
}

// Waits without a timeout: the writer may count rows for a while, and the job ends if it fails.
std::shared_ptr<const ExampleFile> wait_for(const Descriptor& file, const TokenizeJob& job) {
  constexpr double kLongestStill = 1800;
  Stopwatch still;
  for (off_t size = 0; !ExampleFile::is_finished(file);) {
    if (const off_t now = lseek(file.get(), 0, SEEK_END); std::exchange(size, now) != now)
      still = {};
    if (still.seconds() > kLongestStill) {
      fail("the rank that tokenises {} has written nothing for {}; check its disk", job.path,
           human_seconds(kLongestStill));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return std::make_shared<ExampleFile>(MappedFile(fmt::format("/proc/self/fd/{}", file.get())),
                                       job.path, job.vocab_size);
}

}  // namespace

// The files are hashed only once. After that, a link named after their stamp leads to the entry.
std::string ExampleCache::entry_name(const TokenizeJob& job, const std::string& settings,
                                     const std::string& stamp) {
  const std::string link = stamp.empty() ? "" : digest_of(settings + stamp).append(kStamp);
  used_.insert(link);
  std::error_code unlinked;
  if (const fs::path known = fs::read_symlink(folder_ / link, unlinked);
      !link.empty() && known.native().ends_with(kEntry)) {
    return known.filename();
  }
  std::string digests = settings;
  for (const fs::path& file : job.files) digests += FileDigest::of_file(file).xxh3;
  std::string entry = digest_of(digests).append(kEntry);
  if (writes_ && !link.empty() && stamp_of(job.files).digest == stamp) {
    make_folders(folder_);
    fs::create_symlink(entry, folder_ / link, unlinked);
  }
  return entry;
}

std::shared_ptr<const ExampleFile> ExampleCache::find(const TokenizeJob& job,
                                                      const std::string& entry) const {
  const fs::path path = folder_ / entry;
  if (std::error_code unreadable; entry.empty() || !fs::is_regular_file(path, unreadable))
    return nullptr;
  MappedFile file(path);
  try {
    return std::make_shared<ExampleFile>(std::move(file), job.path, job.vocab_size);
  } catch (const Error&) {
    warn_of("retry", "{} is damaged, so {} is tokenised again", path.string(), job.path);
    if (std::error_code kept; writes_) fs::remove(path, kept);
    return nullptr;
  }
}

std::unique_ptr<ExampleWriter> ExampleCache::start_writing(const TokenizeJob& job,
                                                           const std::string& entry) const {
  if (writes_ && !entry.empty()) {
    make_folders(folder_);
    return std::make_unique<ExampleWriter>(folder_ / entry);
  }
  const fs::path folder = text_variable(current_environment(), "TMPDIR").value_or("/tmp");
  if (access(folder.c_str(), W_OK) != 0) {
    refuse(
        "the tokens of {} need a folder, and {} cannot be written; set TMPDIR, or add "
        "--data-cache-path DIR",
        job.path, folder.string());
  }
  return std::make_unique<ExampleWriter>(folder / "megalith");
}

// Another node may have been quicker, and its ranks have that file mapped.
void ExampleCache::publish(ExampleWriter& writer) const {
  ScratchFile& file = writer.file();
  file.sync();
  if (const auto lock = try_lock(folder_ / ".lock"); lock && !fs::exists(file.destination()))
    file.rename_to_destination();
}

std::shared_ptr<const ExampleFile> ExampleCache::open(TokenizeJob job) {
  const std::string settings = settings_of(job);
  const FileStamp stamp = stamp_of(job.files);
  const std::string key = digest_of(node_key() + settings + stamp.digest);
  const std::vector<std::string> keys = world_.gather(key);
  const auto leader = std::ranges::find(keys, key) - keys.begin();

  std::string entry, shared;
  std::shared_ptr<const ExampleFile> found;
  std::unique_ptr<ExampleWriter> writer;
  if (leader == world_.rank()) {
    if (!stamp.has_pipe && (writes_ || fs::is_directory(folder_)))
      used_.insert(entry = entry_name(job, settings, stamp.is_reliable ? stamp.digest : ""));
    found = find(job, entry);
    if (!found) writer = start_writing(job, entry);
    shared = found ? fs::absolute(folder_ / entry).string() : writer->file().shared_path();
    job.threads = std::min<int>(job.threads * int(std::ranges::count(keys, key)), kMostThreads);
  }
  shared = world_.gather(shared)[leader];
  const Descriptor leaders(leader == world_.rank() ? -1
                                                   : ::open(shared.c_str(), O_RDONLY | O_CLOEXEC));
  world_.gather("");  // After this barrier the leader's file may be unlinked.
  if (leaders) return wait_for(leaders, job);
  if (found) {
    info("the tokens of {} are taken from {}", job.path, shared);
    return found;
  }

  if (!writer) writer = start_writing(job, entry);
  tokenize_examples(job, *writer);
  if (stamp_of(job.files).digest != stamp.digest)
    refuse("{} changed while it was read; start again when it is whole", job.path);
  MappedFile tokens = writer->file().map();
  if (!writes_ || entry.empty())
    return std::make_shared<ExampleFile>(std::move(tokens), job.path, job.vocab_size);
  publish(*writer);
  info("the tokens of {} are kept in {}", job.path, (folder_ / entry).string());
  return std::make_shared<ExampleFile>(std::move(tokens), job.path, job.vocab_size);
}

void ExampleCache::prune() const {
  if (!writes_ || world_.rank() != 0) return;
  for (const std::string& name : names_in(folder_)) {
    if ((name.ends_with(kEntry) || name.ends_with(kStamp)) && !used_.contains(name)) {
      std::error_code kept;
      fs::remove(folder_ / name, kept);
    }
  }
}

}  // namespace megalith
