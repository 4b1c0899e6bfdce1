#include "data/cache/data_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <future>
#include <random>

#include "base/os/environment.h"
#include "base/progress.h"
#include "base/strings.h"
#include "comm/consensus.h"
#include "comm/transport/socket.h"
#include "data/cache/checksum_file.h"
#include "io/digest.h"
#include "io/scratch_file.h"

namespace megalith {
namespace {

constexpr std::string_view kNotesName = "checked-files.txt";

// A line "KEY TEXT" for each note.
std::map<std::string, std::string> parse_notes(std::string_view lines) {
  std::map<std::string, std::string> notes;
  for (const std::string& line : split(lines, '\n')) {
    if (const size_t space = line.find(' '); space != line.npos)
      notes[line.substr(0, space)] = line.substr(space + 1);
  }
  return notes;
}

// A checksum, and then the notes. A damaged file counts as an empty one.
std::map<std::string, std::string> read_notes(const fs::path& path) {
  if (std::error_code unreadable; !fs::is_regular_file(path, unreadable)) return {};
  const MappedFile file(path);
  const size_t end = std::min(file.bytes().find('\n'), file.bytes().size());
  const std::string_view lines = file.bytes().substr(end);
  if (file.bytes().substr(0, end) != FileDigest::of(lines).xxh3) return {};
  return parse_notes(lines);
}

}  // namespace

DataCache::DataCache(Options options, World& world) : options_(std::move(options)), world_(world) {
  const std::vector<std::string> hosts = world.gather(host_name());
  const auto self = hosts.begin() + world.rank();
  on_node_ = {int(std::count(hosts.begin(), self, *self)), int(std::ranges::count(hosts, *self))};
  const std::string id = world.gather(fmt::format("{:x}", std::random_device()()))[0];
  if (!options_.folder.empty()) notes_ = read_notes(options_.folder / kNotesName);
  is_temporary_ = options_.folder.empty() && options_.writes;
  if (is_temporary_) {
    options_.folder = fs::path(text_variable(current_environment(), "TMPDIR").value_or("/tmp")) /
                      ("megalith-data-" + id);
  }
}

// Its files stay readable where they are mapped.
DataCache::~DataCache() {
  if (std::error_code kept; is_temporary_) fs::remove_all(options_.folder, kept);
}

bool DataCache::keeps(int64_t bytes) const {
  return !options_.folder.empty() && bytes >= (options_.is_named ? 0 : kWorthKeeping) &&
         !(is_temporary_ && world_.size() == 1);
}

fs::path DataCache::path_of(const std::string& name) {
  used_.insert(name);
  return options_.folder / name;
}

std::vector<std::string> DataCache::remember(std::span<const FileStamp> files,
                                             std::span<const std::string> settings,
                                             const std::function<std::string(size_t)>& compute) {
  std::vector<std::string> keys, lines(files.size());
  int64_t bytes = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    keys.push_back(FileDigest::of(files[i].digest + settings[i]).xxh3);
    if (files[i].is_reliable && notes_.contains(keys[i])) lines[i] = notes_[keys[i]];
    bytes += files[i].bytes;
  }
  const bool is_new = std::ranges::count(lines, "") > 0, is_large = bytes >= kWorthKeeping;
  std::string mine;
  run_share({.label = "checking data sets",
             .sizes = std::vector<int64_t>(is_large ? files.size() : 0, 1),
             .is_done = [&](size_t i) { return !lines[i].empty(); },
             .run =
                 [&](size_t i, std::atomic<int64_t>& done) {
                   mine += fmt::format("{} {}\n", keys[i], compute(i));
                   ++done;
                 }},
            world_.host().place());
  std::map<std::string, std::string> shared = parse_notes(join(world_.gather(mine), ""));
  for (size_t i = 0; i < files.size(); ++i) {
    // Nodes that have their own copies of a file give it different keys.
    if (lines[i].empty()) lines[i] = shared.contains(keys[i]) ? shared[keys[i]] : compute(i);
    if (files[i].is_reliable) notes_[keys[i]] = lines[i];
  }
  if (is_new && is_large && options_.writes && !is_temporary_ && on_node_.index == 0) write_notes();
  return lines;
}

void DataCache::write_notes() try {
  std::string lines;
  for (const auto& [key, text] : notes_) lines += fmt::format("\n{} {}", key, text);
  make_folders(options_.folder);
  ScratchFile file(options_.folder / kNotesName);
  file.append(FileDigest::of(lines).xxh3 + lines);
  file.sync();
  file.rename_to_destination();
} catch (const Error&) {
  // A cache that is read-only or full still serves what it has.
}

void DataCache::build(const Work& work) {
  Work checked = work;
  if (!options_.writes) checked.sizes.clear();
  checked.run = [&](size_t item, std::atomic<int64_t>& done) {
    if (is_temporary_) mkdir(options_.folder.c_str(), 0700);
    make_folders(options_.folder);
    work.run(item, done);
  };
  run_share(checked, world_.host().place());
  run_share(checked, on_node_);
  // Where the cache cannot be written, no rank can tell the others that it has verified a file.
  checked.sizes = work.sizes;
  if (options_.writes && access(options_.folder.c_str(), W_OK) == 0) checked.sizes.clear();
  checked.run = [](size_t, std::atomic<int64_t>&) {};
  run_share(checked, {});
}

// A rank votes after each second that it has computed, so long work never meets the job's timeout,
// and a rank that is stuck on its disk does.
void DataCache::run_share(const Work& work, Partition share) {
  std::vector<size_t> items;
  int64_t total = 0;
  for (size_t i = share.index; i < work.sizes.size(); i += share.count) {
    items.push_back(i);
    total += work.sizes[i];
  }
  std::atomic<size_t> next = 0;
  std::atomic<int64_t> done = 0;
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min<size_t>(work.threads, items.size())) {
    workers.push_back(std::async(std::launch::async, [&] {
      try {
        for (size_t i = next++; i < items.size(); i = next++) {
          if (work.is_done(items[i])) {  // This may read a whole file.
            done += work.sizes[items[i]];
          } else {
            work.run(items[i], done);
          }
        }
      } catch (...) {
        next = items.size();
        throw;
      }
    }));
  }
  Progress progress(work.label, total);
  Consensus consensus(world_);
  do {
    for (const std::clock_t start = std::clock();
         !workers.empty() && std::clock() - start < CLOCKS_PER_SEC;) {
      if (!work.label.empty()) progress.update(done);
      if (workers.back().wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
        continue;
      workers.back().get();
      workers.pop_back();
    }
  } while (consensus.vote(double(workers.size())) > 0);
}

void DataCache::prune() const {
  Consensus(world_).vote();  // Every rank has now mapped its files.
  if (options_.is_named || !options_.writes || world_.rank() != 0) return;
  for (const std::string& file : names_in(options_.folder)) {
    const std::string name = file.substr(
        0, file.size() - (file.ends_with(kChecksumEnding) ? kChecksumEnding.size() : 0));
    const size_t hash = name.find_first_not_of("0123456789abcdef");
    const bool is_ours =
        (hash == 16 && name.ends_with(".order")) ||
        (hash == 32 && (name.ends_with("_document.bin") || name.ends_with("_document.idx")));
    if (std::error_code kept; is_ours && !used_.contains(name))
      fs::remove(options_.folder / file, kept);
  }
}

}  // namespace megalith
