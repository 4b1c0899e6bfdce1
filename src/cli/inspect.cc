// The findings are gathered as JSON, and the text for people is made from that.
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"
#include "checkpoint/load.h"
#include "checkpoint/survey.h"
#include "cli/command.h"
#include "config/flags/common.h"
#include "formats/other_formats.h"
#include "formats/token_file.h"
#include "hub/cache.h"
#include "hub/hash.h"

namespace megalith {
namespace {

std::string line(std::string_view label, const std::string& value) {
  return fmt::format("{:<14}{}\n", label, on_one_line(value));
}

std::optional<std::string> data_prefix(const std::string& path) {
  const std::string stem =
      path.ends_with(".bin") || path.ends_with(".idx") ? path.substr(0, path.size() - 4) : path;
  for (const std::string& prefix : {stem, stem + "_text_document"}) {
    if (fs::is_directory(path) || !fs::is_regular_file(prefix + ".idx")) continue;
    // An index beside a pickle must not make it pass for tokens.
    if (survey_files(prefix + ".bin", {}).at(0).globals.empty()) return prefix;
  }
  return std::nullopt;
}

Json inspect_data(const std::string& prefix, const TokenizerConfig& config) {
  constexpr int32_t kSample = 64;
  const TokenFile file(prefix);
  int64_t tokens = 0;
  int32_t longest = 0;
  std::vector<int32_t> sample;
  for (int64_t i = 0; i < file.sequences(); ++i) {
    tokens += file.length(i);
    longest = std::max(longest, file.length(i));
    if (!sample.empty()) continue;
    sample.resize(std::min(kSample, file.length(i)));
    file.read(i, 0, sample, INT32_MAX);
  }
  Json report = {{"format", "Megatron data set"}, {"documents", file.documents()},
                 {"sequences", file.sequences()}, {"tokens", tokens},
                 {"longest_sequence", longest},   {"token_bytes", file.token_bytes()},
                 {"sample_tokens", sample}};
  if (const auto tokenizer = open_tokenizer(config, fs::absolute(prefix).parent_path())) {
    report["sample_text"] = tokenizer->decode(sample);
  }
  return report;
}

std::string data_text(const Json& report) {
  const auto count = [&](const char* key) { return human_count(report[key]); };
  return line("format", fmt::format("Megatron data set, {} bytes a token", count("token_bytes"))) +
         line("documents", count("documents")) +
         line("sequences", fmt::format("{}, the longest of {} tokens", count("sequences"),
                                       count("longest_sequence"))) +
         line("tokens", count("tokens")) +
         line("first ids",
              fmt::format("{}", fmt::join(report["sample_tokens"].get<std::vector<int>>(), " "))) +
         line("as text",
              report.value("sample_text", "(name the tokenizer with --tokenizer-model)"));
}

// Once for each file, and for each reason.
void add_damage(Json& report, const fs::path& file, const std::string& reason) {
  const auto is_known = [&](const Json& entry) {
    return entry["file"] == file.string() || entry["reason"] == reason;
  };
  if (std::ranges::none_of(report["damaged"], is_known))
    report["damaged"].push_back({{"file", file}, {"reason", reason}});
}

// One at a time, so that every damaged file is named.
void verify_checksums(const fs::path& folder, const Manifest& manifest, std::string_view stem,
                      Json& report) {
  const auto is_here = [&](const auto& file) {
    return file.first.starts_with("optimizer") && file.first.ends_with(".safetensors") &&
           fs::exists(folder / file.first);
  };
  // Users delete the optimizer's files to save space.
  const bool has_optimizer = std::ranges::any_of(manifest.files, is_here);
  for (const auto& [name, digest] : manifest.files) {
    if (name.starts_with("optimizer") && !has_optimizer) continue;
    try {
      verify_files(folder, {.files = {{name, digest}}}, stem, {});
    } catch (const Error& error) {
      add_damage(report, folder / name, error.what());
    }
  }
}

// A file in the hub's cache is named by its hash.
void verify_blobs(const fs::path& folder, Json& report) {
  for (const std::string& name : names_in(folder)) {
    std::error_code absent;
    const fs::path file = folder / name, blob = fs::read_symlink(file, absent);
    if (blob.parent_path().filename() != "blobs" || !is_hash(blob.filename().native()) ||
        !fs::is_regular_file(file, absent) || matches_hub_hash(file, blob.filename().native())) {
      continue;
    }
    add_damage(
        report, file,
        fmt::format("{} does not match the hub's hash; delete {}, and it is downloaded again",
                    file.string(), fs::canonical(file).string()));
  }
}

// What --load would make of the path, or why it would refuse. Returns the folder that it chose,
// and sets `damage` if that is the reason.
fs::path describe_model(const fs::path& path, Json& report, std::string& damage) {
  fs::path folder = path;
  try {
    const Checkpoint checkpoint(path);
    const ModelSpec& spec = checkpoint.config().spec;
    const ParamTable table = table_of(spec);
    if (checkpoint.folder().parent_path() == (path / "").parent_path())
      folder = checkpoint.folder();
    report.update({{"format", checkpoint.format()},
                   {"folder", checkpoint.folder()},
                   {"architecture",
                    describe(spec) + (was_trained_for_dmc(checkpoint) ? "; trained for DMC" : "")},
                   {"config", parse_json(checkpoint.config().text, "config.json")},
                   {"parameters", table.count()},
                   {"arguments", checkpoint.arguments()}});
    if (const auto state =
            checkpoint.manifest() ? checkpoint.manifest()->state : checkpoint.foreign_state()) {
      report.update(
          {{"iteration", state->iteration}, {"consumed_samples", state->consumed_samples}});
    }
    const auto& manifest = checkpoint.manifest();
    if (manifest) verify_checksums(checkpoint.folder(), *manifest, "optimizer", report);
    try {
      checkpoint.weights(table);  // It checks the weights, but stops at the first damaged file.
    } catch (const Error&) {
      if (manifest) verify_checksums(checkpoint.folder(), *manifest, "model", report);
      throw;
    }
  } catch (const Error& error) {
    report["not_loadable"] = error.what();
    if (error.cause() == cause::kCheckpointCorrupt) damage = error.what();
  }
  return folder;
}

// Of several GGUF files, the first is described.
void describe_gguf(const FileSurvey& file, Json& report) {
  const Json metadata = Json::parse(file.gguf_metadata);
  double parameters = 0;
  for (const FileSurvey::Tensor& tensor : file.tensors)
    parameters += std::accumulate(tensor.shape.begin(), tensor.shape.end(), 1.0, std::multiplies());
  const Json architecture = metadata.value("general.architecture", Json());
  report.update({{"format", "GGUF"},
                 {"architecture", architecture.is_string() ? architecture : Json("unknown")},
                 {"parameters", int64_t(std::min(parameters, 0x1p62))},
                 {"metadata", metadata}});
}

std::string metadata_text(const Json& metadata) {
  std::string text = fmt::format("\n{} keys\n", metadata.size());
  for (const auto& [key, value] : metadata.items()) {
    text +=
        fmt::format("  {:<44.100}  {:.50}\n", on_one_line(key),
                    value.is_object() ? fmt::format("a list of {}", human_count(value["length"]))
                                      : on_one_line(dump_json(value)));
  }
  return text;
}

Json inspect_files(fs::path path) {
  // These mean something only with the files beside them.
  if (!fs::is_directory(path) && (path.extension() == ".json" || path.extension() == ".distcp")) {
    path = fs::absolute(path).parent_path();
  }
  constexpr const char* kRisks[] = {"none", "unknown", "runs-code"};
  Json report = {{"tensors", Json::array()},
                 {"globals", Json::array()},
                 {"damaged", Json::array()},
                 {"unread", Json::array()}};
  std::string damage;
  const fs::path folder = describe_model(path, report, damage);
  verify_blobs(folder, report);
  const std::vector<FileSurvey> files = survey_files(path, folder);
  if (files.empty() && !report.contains("format")) {
    refuse_other_weights_in(path);
    refuse("{} holds no checkpoint or pickle; name one, or the prefix of a data set",
           path.string());
  }
  std::map<std::string, Json> globals;
  for (const FileSurvey& file : files) {
    if (!file.gguf_metadata.empty() && !report.contains("format")) describe_gguf(file, report);
    for (const auto& [name, type, shape] : file.tensors) {
      report["tensors"].push_back(
          {{"file", file.path}, {"name", name}, {"type", type}, {"shape", shape}});
    }
    for (const auto& [name, risk] : file.globals) {
      Json& global = globals[name];
      if (!global.is_null() && (risk == Risk::kNone || global["could_run_code"])) continue;
      global = {{"name", name},
                {"file", file.path},
                {"risk", kRisks[int(risk)]},
                {"could_run_code", risk != Risk::kNone}};
    }
    if (file.is_other_format) {
      report["unread"].push_back({{"file", file.path}, {"reason", file.damage}});
    } else if (!file.damage.empty()) {
      add_damage(report, file.path, file.damage);
    }
  }
  if (!damage.empty() && report["damaged"].empty()) add_damage(report, folder, damage);
  report["could_run_code"] = false;
  for (const auto& [name, global] : globals) {
    report["globals"].push_back(global);
    if (global["could_run_code"]) report["could_run_code"] = true;
  }
  return report;
}

// One row for tensors that differ only in their layer or their file.
std::string tensors_text(const Json& tensors) {
  std::map<std::array<std::string, 3>, int64_t> rows;
  constexpr size_t kWidest = 100;
  size_t width = 0;
  for (const Json& tensor : tensors) {
    Values words = split(on_one_line(tensor["name"]), '.');
    for (std::string& word : words) word = parse_integer(word) ? "*" : word;
    const std::string name = join(words, ".");
    width = std::max(width, std::min(name.size(), kWidest));
    ++rows[{name, on_one_line(tensor["type"]),
            fmt::format("[{}]", fmt::join(tensor["shape"].get<std::vector<int64_t>>(), ", "))}];
  }
  std::string text = fmt::format("\n{} tensors\n", human_count(std::ssize(tensors)));
  for (const auto& [row, count] : rows) {
    text += fmt::format("  {:>5} x  {:<{}}  {:<4}  {}\n", count, row[0], width, row[1], row[2]);
  }
  return text;
}

std::string files_text(const Json& report) {
  std::string text;
  for (const char* key : {"format", "folder", "architecture", "parameters", "iteration"}) {
    if (!report.contains(key)) continue;
    text += line(
        key, report[key].is_string() ? report[key].get<std::string>() : human_count(report[key]));
  }
  if (report.contains("not_loadable")) text += line("not loadable", report["not_loadable"]);
  if (report.contains("metadata")) text += metadata_text(report["metadata"]);
  text += tensors_text(report["tensors"]);
  text += fmt::format("\n{} pickle globals\n", report["globals"].size());
  for (const Json& global : report["globals"]) {
    const std::string name = on_one_line(global["name"]);
    text += !global["could_run_code"]
                ? fmt::format("  {}\n", name)
                : fmt::format("! {}  COULD RUN CODE{}, in {}\n", name,
                              global["risk"] == "unknown" ? " (not known to be harmless)" : "",
                              on_one_line(global["file"]));
  }
  for (const Json& file : report["damaged"]) text += "\n" + line("damaged", file["reason"]);
  for (const Json& file : report["unread"]) text += "\n" + line("not read", file["reason"]);
  if (report["could_run_code"])
    text += "\nLoading this with torch.load or pickle could run code. Megalith runs none of it.\n";
  return text;
}

class InspectCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    table.begin_group("Inspection");
    table.add("PATH", "", path_,
              "A checkpoint, a GGUF file, a pickle, a Hugging Face name or a data set");
    table.add("--json", json_, "Print the result as JSON");
    add_tokenizer_flags(table, tokenizer_);
  }

  int run(const Settings&) override {
    if (path_.empty()) refuse("there is nothing to inspect; add a PATH");
    const auto prefix = data_prefix(path_);
    const Json report = prefix ? inspect_data(*prefix, tokenizer_)
                               : inspect_files(locate_model(path_, HubFiles::kModel));
    print_result(
        json_ ? report.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n"
        : prefix ? data_text(report)
                 : files_text(report));
    if (prefix) return 0;
    if (report["could_run_code"]) return int(Status::kFound);
    for (const auto& [list, why] : {std::pair("damaged", cause::kCheckpointCorrupt),
                                    std::pair("unread", cause::kCheckpointNotLoaded)}) {
      if (!report[list].empty())
        throw Error(Status::kRefused, why, on_one_line(report[list][0]["reason"]));
    }
    return 0;
  }

 private:
  std::string path_;
  TokenizerConfig tokenizer_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_inspect_command() { return std::make_unique<InspectCommand>(); }

}  // namespace megalith
