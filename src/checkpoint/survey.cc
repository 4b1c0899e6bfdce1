#include "checkpoint/survey.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/progress.h"
#include "base/strings.h"
#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "formats/torch/torch_dist.h"

namespace megalith {
namespace {

constexpr std::string_view kUsualEndings[] = {".safetensors", ".gguf",    ".pt",  ".pth",
                                              ".bin",         ".ckpt",    ".pkl", ".pickle",
                                              ".joblib",      ".metadata"};

bool has_usual_ending(const fs::path& path) {
  const std::string name = path.filename();
  return std::ranges::any_of(kUsualEndings, [&](auto end) { return name.ends_with(end); });
}

bool is_token_file(const fs::path& path) {
  return path.extension() == ".bin" && fs::exists(fs::path(path).replace_extension(".idx"));
}

// An index may give a shard any name. A .distcp file is read through its .metadata.
bool starts_like_a_pickle(const fs::path& path) {
  const MappedFile file(path);
  if (!is_zip(file.bytes())) return file.bytes().starts_with('\x80');
  return path.extension() != ".distcp" || !fs::exists(path.parent_path() / ".metadata");
}

// Protocols 0 and 1 have no opening mark, and any pickle may leave it out. But a text can begin as
// one does: "click\nnumpy\n" names the global lick.numpy. So unless the whole file reads, or it
// gets as far as a call, only the globals that are known to run code count.
FileSurvey survey_unmarked(const fs::path& path) {
  FileSurvey survey{path};
  const MappedFile file(path);
  Unpickler unpickler(path, survey.globals);
  try {
    for (std::string_view rest = file.bytes(); !rest.empty();) unpickler.read(rest);
  } catch (const Error& error) {
    if (error.cause() != cause::kCheckpointCorrupt) {
      survey.damage = error.what();  // It is past our limits, which Python does not have.
    } else if (!unpickler.has_call()) {
      std::erase_if(survey.globals,
                    [](const auto& each) { return each.second != Risk::kRunsCode; });
    }
  }
  return survey;
}

void list(const StoredTensors& tensors, FileSurvey& survey) {
  for (const auto& [name, tensor] : tensors) {
    survey.tensors.push_back({name, tensor.type_name, tensor.shape});
  }
}

// A file of another format can be a pickle too, which torch.load would run. Most are not, and then
// their bytes may read as nonsense that no Python could import.
void look_for_hidden_pickle(FileSurvey& survey) {
  try {
    const TorchFile pickled(survey.path, &survey.globals);
  } catch (const Error&) {
    const auto in_a_name = [](unsigned char c) {
      return std::isalnum(c) || std::strchr("_.\\()", c);
    };
    std::erase_if(survey.globals, [&](const auto& entry) {
      const std::string& name = entry.first;
      return name.starts_with("(extension)") || name.find('\0') != std::string::npos ||
             name.starts_with('.') || name.ends_with('.') || !std::ranges::all_of(name, in_a_name);
    });
  }
}

// One bad chunk must not hide the pickles of those after it.
void survey_chunks(FileSurvey& survey) {
  DistFolder folder(survey.path.parent_path(), &survey.globals);
  for (const auto& [name, tensor] : folder.tensors()) {
    survey.tensors.push_back({name, tensor.type_name, tensor.shape});
  }
  for (const DistFolder::Range& range : folder.ranges()) {
    try {
      folder.open(range);
    } catch (const Error& error) {
      survey.damage = error.what();
    }
  }
}

FileSurvey survey_file(const fs::path& path, bool expects_tensors) {
  FileSurvey survey{path};
  try {
    if (!expects_tensors || is_token_file(path)) {
      look_for_hidden_pickle(survey);
    } else if (path.filename() == ".metadata") {
      survey_chunks(survey);
    } else if (map_untrusted(path).bytes().starts_with(kGgufMagic) || path.extension() == ".gguf") {
      look_for_hidden_pickle(survey);
      GgufContents contents = read_gguf(MappedFile(path).bytes(), on_one_line(path));
      survey.gguf_metadata = std::move(contents.metadata);
      for (const auto& [name, type, shape] : contents.tensors)
        survey.tensors.push_back({name, std::string(name_of(type)), shape});
    } else if (is_safetensors(map_untrusted(path).bytes())) {
      look_for_hidden_pickle(survey);
      list(TensorFiles(path).tensors(), survey);
    } else if (path.extension() == ".safetensors") {
      look_for_hidden_pickle(survey);
      const TensorFiles refused(path);
    } else {
      const TorchFile file(path, &survey.globals);
      list(file.tensors(file.root()), survey);
    }
  } catch (const Error& error) {
    survey.damage = error.what();
    survey.is_other_format = error.cause() == cause::kCheckpointNotLoaded;
  }
  return survey;
}

}  // namespace

std::vector<FileSurvey> survey_files(const fs::path& path, const fs::path& listed) {
  if (!fs::is_directory(path)) return {survey_file(path, true)};
  // The listed folder may be a link, which the walk does not follow.
  std::map<fs::path, bool> files;
  for (const fs::path& folder : {path, listed}) {
    for (const auto& entry : fs::recursive_directory_iterator(folder)) {
      if (entry.is_regular_file() &&
          (has_usual_ending(entry) || access(entry.path().c_str(), R_OK) == 0))
        files[entry.path().lexically_normal()] = folder == listed;
    }
  }
  std::vector<FileSurvey> surveys;
  Progress progress("reading files", std::ssize(files));
  for (int64_t done = 0; const auto& [file, is_listed] : files) {
    const bool is_marked = has_usual_ending(file) || starts_like_a_pickle(file);
    FileSurvey survey =
        is_marked ? survey_file(file, has_usual_ending(file)) : survey_unmarked(file);
    if (!is_listed) survey.tensors = {};
    if (is_marked || !survey.globals.empty() || !survey.damage.empty())
      surveys.push_back(std::move(survey));
    progress.update(++done);
  }
  return surveys;
}

}  // namespace megalith
