#include "checkpoint/convert.h"

#include <unistd.h>

#include <cerrno>

#include "base/os/interrupt.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/disk.h"
#include "checkpoint/gguf/export.h"
#include "checkpoint/hf/matcher.h"
#include "checkpoint/megatron/args.h"
#include "checkpoint/native/run_folder.h"
#include "formats/safetensors.h"
#include "formats/torch/torch_save.h"

namespace megalith {
namespace {

struct Interrupted {};

class Writer {
 public:
  Writer(const Conversion& conversion, std::string gguf_name)
      : conversion_(conversion), gguf_name_(std::move(gguf_name)) {
    const ModelSpec& spec = conversion.config.spec;
    if (conversion.target == Conversion::Target::kGguf) {
      bytes_ = gguf_.emplace(conversion, gguf_name_).bytes();
      return;
    }
    if (conversion.target == Conversion::Target::kHuggingFace) {
      for (const NamedTensor& layout :
           name_tensors(conversion.config.in_weights(), spec, conversion.table)) {
        add(layout.name, layout.param, as_in_file(layout, conversion.weights[layout.param.index]));
        headings_.back().shape = layout.dimensions(conversion.table);
      }
      bytes_ += bytes_in(conversion.other_towers);
      return;
    }
    if (!conversion.other_towers.empty())
      refuse("Megatron's format has no place for {} and the like; use --to hf",
             conversion.other_towers.begin()->first);
    args_ = pickled_args(conversion.config, conversion.type.value_or(conversion.weights[0].type()),
                         conversion.dmc_arguments);
    for (const Param param : conversion.table.all()) {
      const ParamSpec& ours = conversion.table[param];
      const LazyTensor& values = conversion.weights[param.index];
      for (Partition expert{0, int(ours.experts)}; expert.index < expert.count; ++expert.index) {
        add(to_megatron_name(part_of_expert(ours, expert.index).name, &spec), param,
            values.rows(Span{0, ours.shape.rows()}.part(expert)));
      }
      if (ours.experts > 0) continue;
      const RowOrder order = ours.sections.size() == 3 ? RowOrder::kByGroup : RowOrder::kParts;
      add(to_megatron_name(ours.name, &spec), param,
          values.gather(runs_in_order(order, ours, spec.heads(), 1)));
    }
  }

  int64_t bytes() const { return bytes_; }

  void write(const fs::path& folder) {
    progress_.emplace("converting", bytes_, Progress::Options{.bytes = true});
    if (gguf_) {
      write_file(folder / gguf_name_,
                 [&](const ByteSink& sink) { gguf_->write(with_progress(sink)); });
      return write_small_files(folder, {{"Modelfile", gguf_->modelfile()}});
    }
    conversion_.target == Conversion::Target::kHuggingFace ? write_hugging_face(folder)
                                                           : write_megatron(folder);
  }

 private:
  void add(const std::string& name, Param param, LazyTensor values) {
    const Shape shape = values.shape();
    const DType type = conversion_.table[param].is_always_fp32
                           ? DType::kF32
                           : conversion_.type.value_or(values.type());
    headings_.push_back({name, type, {shape.rows(), shape.columns()}});
    headings_.back().shape.resize(shape.rank());
    values_.push_back(std::move(values));
    bytes_ += shape.size() * size_of(type);
  }

  DType main_type() const { return headings_[0].type; }  // The embedding's.

  ByteSink with_progress(const ByteSink& sink) {
    return [&](std::string_view bytes) {
      if (interrupt_signal()) throw Interrupted();
      sink(bytes);
      progress_.value().update(done_ += std::ssize(bytes));
    };
  }

  void stream(size_t index, const ByteSink& sink) {
    values_[index].stream(headings_[index].type, with_progress(sink));
  }

  static void write_file(const fs::path& path,
                         const std::function<void(const ByteSink&)>& contents) {
    FileWriter file(path);
    contents([&](std::string_view bytes) { file.write(bytes); });
    file.sync();
  }

  void write_hugging_face(const fs::path& folder) {
    const TensorFilesPlan plan =
        plan_tensor_files("model", headings_, kUsualFileBytes, &conversion_.other_towers);
    const bool sharded = plan.files.size() > 1 || plan.copies;
    size_t next = 0;
    for (const TensorFilesPlan::File& file : plan.files) {
      write_file(folder / (sharded ? file.name : "model.safetensors"), [&](const ByteSink& sink) {
        sink(file.header);
        for (size_t i = 0; i < file.tensors; ++i) stream(next++, sink);
      });
    }
    if (plan.copies) {
      write_file(folder / plan.copies->name, [&](const ByteSink& sink) {
        sink(plan.copies->header);
        stream_tensors(conversion_.other_towers, with_progress(sink));
      });
    }
    std::map<std::string, std::string> small = conversion_.side_files;
    small["config.json"] = saved_config_text(conversion_.config, main_type());
    if (sharded) small[plan.index_name] = plan.index;
    write_small_files(folder, small);
  }

  void write_megatron(const fs::path& folder) {
    using namespace pickled;
    Dict model;
    for (const auto& [name, type, shape] : headings_) {
      model.emplace_back(name, tensor(model.size(), type, shape));
    }
    const std::string pickle = whole(dict({{"args", args_},
                                           {"checkpoint_version", real(3)},
                                           {"iteration", integer(0)},
                                           {"model", dict(model)}}));
    const fs::path release = folder / "release", rank = release / "mp_rank_00";
    make_folders(rank);
    write_file(rank / kMegatronFiles[0], [&](const ByteSink& file) {
      write_torch_file(file, pickle, values_.size(),
                       [&](size_t index, const ByteSink& sink) { stream(index, sink); });
    });
    sync_folder(rank);
    write_small_files(release, conversion_.side_files);
    write_small_files(folder, {{std::string(kLatestName), "release"}});
  }

  const Conversion& conversion_;
  std::string gguf_name_;
  std::optional<GgufExport> gguf_;
  std::vector<TensorHeading> headings_;
  std::vector<LazyTensor> values_;
  std::string args_;
  int64_t bytes_ = 0, done_ = 0;
  std::optional<Progress> progress_;
};

fs::path modelfile_beside(fs::path gguf) { return gguf.replace_extension(".Modelfile"); }

}  // namespace

bool names_gguf_file(const fs::path& path) { return lower_case(path.extension()) == ".gguf"; }

void require_new_folder(const fs::path& folder) {
  if (names_gguf_file(folder)) {
    if (const std::string name = folder.filename();
        name != on_one_line(name) || contains(name, "\""))
      refuse("a Modelfile cannot name {}; choose a plainer name", name);
    for (const fs::path& path : {folder, modelfile_beside(folder)}) {
      if (fs::exists(path))
        refuse("{} exists already, and nothing is overwritten; name a new file", path.string());
    }
  }
  if (!fs::exists(folder) || (fs::is_directory(folder) && fs::is_empty(folder))) return;
  refuse("--save {} exists already, and nothing is overwritten; name a new folder",
         folder.string());
}

std::optional<int64_t> write_converted(const Conversion& conversion, const fs::path& folder) {
  const bool is_file = names_gguf_file(folder);
  Writer writer(conversion, is_file ? folder.filename() : "model.gguf");
  const fs::path target = (fs::weakly_canonical(fs::absolute(folder)) / "").parent_path();
  const fs::path staging = fmt::format("{}.{}.partial", target.string(), getpid());
  catch_interrupts();
  before_start([&] {
    make_folders(target.parent_path());
    check_disk_space(target.parent_path(), "the model", writer.bytes());
    // A rename can replace an empty folder, but not one that is mounted or is the current
    // directory.
    if (fs::exists(target) && (fs::equivalent(target, ".") || rmdir(target.c_str()) != 0)) {
      refuse("--save {} cannot be replaced; name a new folder, such as {}", folder.string(),
             shell_quoted((folder / "model").string()));
    }
    make_folders(staging);
  });
  std::error_code ignored;
  try {
    writer.write(staging);
    if (is_file) fs::rename(staging / "Modelfile", modelfile_beside(target));
    const fs::path written = is_file ? staging / folder.filename() : staging;
    if (rename(written.c_str(), target.c_str()) != 0) fail_on_file("create", target, errno);
    if (is_file) fs::remove(staging);
  } catch (const Interrupted&) {
    fs::remove_all(staging, ignored);
    return std::nullopt;
  } catch (...) {
    fs::remove_all(staging, ignored);
    throw;
  }
  sync_folder(target.parent_path());
  return writer.bytes();
}

}  // namespace megalith
