#include "data/data_path.h"

#define XXH_STATIC_LINKING_ONLY  // For a hash state on the stack.
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/os/environment.h"
#include "base/progress.h"
#include "base/strings.h"
#include "base/version.h"
#include "data/cache/checksum_file.h"
#include "data/data_files.h"
#include "data/preprocess.h"
#include "io/untrusted.h"

namespace megalith {
namespace {

// A path that cannot be examined counts as existing, so that opening it reports the real error.
bool is_file(const fs::path& path) {
  std::error_code error;
  const fs::file_type type = fs::status(path, error).type();
  return type != fs::file_type::not_found && type != fs::file_type::directory;
}

std::optional<std::string> prefix_of(const std::string& path, const DataConfig& config) {
  if (is_file(path + ".idx")) return path;
  if (is_file(path)) {
    if (!path.ends_with(".bin") && !path.ends_with(".idx")) return std::nullopt;
    return path.substr(0, path.size() - 4);
  }
  for (const std::string& prefix : {path, output_prefix_for(path, config.json_key)}) {
    if (is_file(prefix + ".idx") || is_file(prefix + ".bin")) return prefix;
  }
  return std::nullopt;
}

std::vector<std::string> prefixes_in(const fs::path& folder) {
  std::vector<std::string> prefixes;
  for (const fs::path name : names_in(folder.empty() ? "." : folder)) {
    if (name.extension() == ".idx") prefixes.push_back(folder / name.stem());
  }
  return prefixes;
}

[[noreturn]] void refuse_missing(const fs::path& path) {
  std::error_code error;
  const bool folder = fs::is_directory(path, error);
  const std::vector<std::string> prefixes = prefixes_in(folder ? path : path.parent_path());
  refuse(
      "{} {}; a data path is a file, a folder or a glob of text or rows, a data set on the hub, or "
      "the prefix P of the files P.bin and P.idx that `megalith preprocess` writes{:.300}",
      on_one_line(path), folder ? "is a folder of tokenised data" : "does not exist",
      prefixes.empty() ? "" : "; that folder has " + on_one_line(join(prefixes, ", ")));
}

FileStamp stamp_of_pair(const std::string& prefix) {
  for (const char* extension : {".idx", ".bin"}) {
    if (is_file(prefix + extension)) continue;
    refuse(
        "{0}{1} is missing, and tokenised data is the pair {0}.bin and {0}.idx; copy both, or "
        "make them with `megalith preprocess`",
        prefix, extension);
  }
  return stamp_of({prefix + ".idx", prefix + ".bin"});
}

// Everything that the tokens depend on. The build is part of it, since a fix may change ids.
// Without `reads_text` the inputs are left out.
std::string cache_key(const PreprocessJob& job, const Tokenizer& tokenizer, bool reads_text) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  const auto add = [&](std::string_view bytes) {
    const uint64_t size = bytes.size();
    XXH3_128bits_update(&state, &size, sizeof size);
    XXH3_128bits_update(&state, bytes.data(), size);
  };
  add(fmt::format("{} {} {} {}", version(), job.json_keys[0], job.end_token.value_or(-1),
                  int(job.marks)));
  add(as_chars(std::span(tokenizer.prompt_marks().before)));
  add(as_chars(std::span(tokenizer.prompt_marks().after)));
  for (const auto& [name, bytes] : tokenizer.files()) add(bytes);

  const std::span inputs = std::span(job.inputs).first(reads_text ? job.inputs.size() : 0);
  constexpr int64_t kBlock = 16 << 20;
  int64_t total = 0, done = 0;
  for (const fs::path& path : inputs) total += int64_t(fs::file_size(path));
  Progress progress("reading the text", total, {.bytes = true});
  for (const fs::path& path : inputs) {
    const MappedFile file(path);
    add(fmt::format("{} {}", path.filename().string(), file.bytes().size()));
    for (int64_t at = 0; at < std::ssize(file.bytes()); at += kBlock) {
      const std::string_view block = file.bytes().substr(at, kBlock);
      add(block);
      file.evict(block);
      progress.update(done += std::ssize(block));
    }
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

PreprocessJob job_for(std::vector<fs::path> files, const DataConfig& config,
                      const Tokenizer& tokenizer, int threads) {
  PreprocessJob job{.inputs = std::move(files),
                    .json_keys = {config.json_key},
                    .end_token = tokenizer.end_of_document(),
                    .marks = config.marks.value_or(DocumentMarks::kTokenizers),
                    .threads = threads};
  if (job.marks != DocumentMarks::kFirstRelease) {
    if (config.documents.end_token) job.end_token = config.documents.end_token;
    job.must_mark_documents = true;
  } else if (!tokenizer.prompt_marks().before.empty()) {
    info("documents get no start mark, as in the release that began this run; --add-bos adds it");
  }
  job.append_eod = job.end_token.has_value();
  return job;
}

// One path, on its way to being a token file.
struct DataSource {
  const PathToSplit& given;
  std::string prefix;                 // Of its pair of files, once it has one.
  std::optional<PreprocessJob> text;  // If it is not given as tokens.
};

DataSource locate_source(const PathToSplit& given, const DataConfig& config,
                         const DataContext& context) {
  const std::string& path = given.path;
  if (const auto prefix = prefix_of(path, config)) return {given, *prefix};
  if (!is_text_path(path, config)) refuse_missing(path);
  if (!context.tokenizer) {
    refuse(
        "{} is not tokenised, and no tokenizer was named; give --tokenizer-model, or "
        "--tokenizer-type bytes",
        path);
  }
  return {given, "",
          job_for(locate_data(path, split_to_locate(given.split)), config, *context.tokenizer,
                  context.threads)};
}

// Gives a prefix to each text whose tokens the cache has, or takes now.
void tokenise_into_cache(std::span<DataSource> sources, const DataContext& context,
                         DataCache& cache) {
  std::vector<DataSource*> texts;
  std::vector<FileStamp> stamps;
  int64_t bytes = 0;
  for (DataSource& source : sources) {
    if (!source.text) continue;
    const FileStamp stamp = stamp_of(source.text->inputs);
    if (stamp.has_pipe && cache.options().is_named)
      warn_of("slow", "{} is a pipe, so its tokens are not kept in --data-cache-path",
              source.given.path);
    if (stamp.has_pipe) continue;
    texts.push_back(&source);
    bytes += stamps.emplace_back(stamp).bytes;
  }
  if (!cache.keeps(bytes)) texts.clear();
  stamps.resize(texts.size());
  const auto key = [&](size_t i, bool reads_text) {
    return cache_key(texts[i]->text.value(), *context.tokenizer, reads_text);
  };
  const std::vector<std::string> keys =
      cache.remember(stamps, std::vector(texts.size(), texts.empty() ? "" : key(0, false)),
                     [&](size_t i) { return key(i, true); });

  std::vector<std::string> prefixes;
  prefixes.reserve(texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    prefixes.push_back(cache.options().folder /
                       output_prefix_for(keys[i], texts[i]->text.value().json_keys[0]));
  }
  const auto pair = [&](size_t i) {
    return std::vector<fs::path>{prefixes[i] + ".bin", prefixes[i] + ".idx"};
  };
  const auto is_cached = [&](size_t i) { return matches_checksum(pair(i)); };
  const auto write = [&](size_t i, std::atomic<int64_t>&) {
    PreprocessJob job = texts[i]->text.value();
    // The node's other ranks are idle, unless they have texts of their own.
    job.threads *= std::max(1, cache.ranks_on_node() / int(texts.size()));
    Preprocessed tokens = preprocess(job, *context.tokenizer, cache.options().folder / keys[i]);
    if (is_cached(i)) return;  // Another job was quicker.
    tokens.writers.front().publish();
    write_checksum(pair(i));
  };
  cache.build({.sizes = std::vector<int64_t>(texts.size(), 1), .is_done = is_cached, .run = write});
  for (size_t i = 0; i < texts.size(); ++i) {
    if (!is_cached(i)) continue;
    texts[i]->prefix = prefixes[i];
    if (!cache.is_temporary())
      info("the tokens of {} are kept in {}.bin", texts[i]->given.path, prefixes[i]);
  }
}

TokenFile tokenise_privately(const DataSource& source, const Tokenizer& tokenizer) {
  const std::string& path = source.given.path;
  const fs::path folder = text_variable(current_environment(), "TMPDIR").value_or("/tmp");
  if (access(folder.c_str(), W_OK) != 0) {
    refuse(
        "the tokens of {} need a folder, and {} cannot be written; set TMPDIR, or add "
        "--data-cache-path DIR",
        path, folder.string());
  }
  return preprocess(source.text.value(), tokenizer, folder / "megalith").writers.front().open(path);
}

// Data from a larger vocabulary nearly always shows within a few thousand ids. This reads the ends
// of sequences, since the EOS token tends to have the largest id.
void spot_check(const TokenFile& file, int64_t vocab_size) {
  const int64_t places = std::min<int64_t>(64, file.sequences());
  for (int64_t i = 0; i < places; ++i) {
    const int64_t sequence = (file.sequences() - 1) * i / std::max<int64_t>(1, places - 1);
    std::vector<int32_t> ids(std::min(file.length(sequence), 4096));
    file.read(sequence, file.length(sequence) - std::ssize(ids), ids, vocab_size);
  }
}

TokenFile open_pair(const DataSource& source, const std::string& digest) {
  return {map_untrusted(source.prefix + ".idx"), map_untrusted(source.prefix + ".bin"),
          source.text ? source.given.path : source.prefix + ".bin", digest};
}

// All that takes a pass over the index: "DIGEST TOKENS TOKENS TOKENS", for the three splits.
std::string survey(const TokenFile& file, const PathToSplit& given, const DataContext& context) {
  spot_check(file, context.vocab_size);
  const std::array bounds = split_bounds(given.split, file.sequences(), context.ordering);
  std::string line = file.digest();
  for (size_t k = 0; k < 3; ++k) {
    int64_t tokens = 0;
    for (int64_t i = bounds[k]; i < bounds[k + 1]; ++i) tokens += file.length(i);
    line += fmt::format(" {}", tokens);
  }
  return line;
}

}  // namespace

bool is_text_path(const std::string& path, const DataConfig& config) {
  return !prefix_of(path, config) && names_data(path) && prefixes_in(path).empty();
}

bool is_data_path(const std::string& path, const DataConfig& config) {
  return prefix_of(path, config) || names_data(path);
}

std::vector<SplitTokenFile> open_data_paths(std::span<const PathToSplit> paths,
                                            const DataConfig& config, const DataContext& context,
                                            DataCache& cache) {
  std::vector<DataSource> sources;
  for (const PathToSplit& path : paths) sources.push_back(locate_source(path, config, context));
  tokenise_into_cache(sources, context, cache);

  std::vector<const DataSource*> pairs;
  std::vector<FileStamp> stamps;
  std::vector<std::string> settings;
  for (const DataSource& source : sources) {
    if (source.prefix.empty()) continue;
    const auto [train, valid, test] = source.given.split;
    pairs.push_back(&source);
    // A user may also name the cache's own files.
    for (const char* extension : {".idx", ".bin"})
      cache.path_of(fs::path(source.prefix + extension).filename());
    stamps.push_back(stamp_of_pair(source.prefix));
    settings.push_back(fmt::format("{} {} {} {} {} {}", version(), context.vocab_size,
                                   int(context.ordering), train, valid, test));
  }
  const std::vector<std::string> surveys = cache.remember(stamps, settings, [&](size_t i) {
    return survey(open_pair(*pairs[i], ""), pairs[i]->given, context);
  });

  std::vector<SplitTokenFile> opened;
  std::map<std::vector<fs::path>, std::shared_ptr<const TokenFile>> texts;  // A pipe opens once.
  for (size_t pair = 0; const DataSource& source : sources) {
    std::shared_ptr<const TokenFile> file;
    if (source.prefix.empty()) {
      auto& known = texts[source.text.value().inputs];
      if (!known)
        known = std::make_shared<TokenFile>(tokenise_privately(source, *context.tokenizer));
      file = known;
    }
    const auto words = words_of(file ? survey(*file, source.given, context) : surveys[pair++]);
    if (!file) file = std::make_shared<TokenFile>(open_pair(source, words.at(0)));
    opened.push_back({file,
                      split_bounds(source.given.split, file->sequences(), context.ordering),
                      {std::stoll(words.at(1)), std::stoll(words.at(2)), std::stoll(words.at(3))}});
  }
  return opened;
}

}  // namespace megalith
