// For tests of whole models: both back ends, a model with room to run, and tensors as numbers.
#pragma once

#include <cstring>

#include "backend/cuda/cuda_backend.h"
#include "base/strings.h"
#include "checkpoint/reshard/shard_gatherer.h"
#include "checkpoint/reshard/shard_loader.h"
#include "config/flags/table.h"
#include "model/model.h"
#include "support/helpers.h"
#include "support/strict_backend.h"

namespace megalith {

inline auto test_backends() { return testing::Values(std::string("cpu"), std::string("strict")); }

inline std::unique_ptr<Backend> make_test_backend(const std::string& name) {
  if (name == "emulated_gpu") return cuda::make_backend({});
  return name == "strict" ? std::make_unique<StrictBackend>() : make_cpu_backend({2, "test"});
}

// What scripts/make_goldens.py wrote for `variant`, to MEGALITH_GOLDENS or else tests/goldens.
inline fs::path golden_folder(const std::string& variant) {
  const char* folder = std::getenv("MEGALITH_GOLDENS");
  if (folder) return fs::path(folder) / variant;
  // A path compiled in would be wrong when checkouts share a compiler cache.
  return fs::canonical("/proc/self/exe").parent_path() / "goldens" / variant;
}

// "--a 1 --b", where a flag that is repeated keeps its last value.
inline Settings settings_of(std::string_view line) {
  Settings settings;
  std::string flag;
  for (const std::string& word : split(line, ' ')) {
    if (word.starts_with("--")) {
      settings[flag = word].clear();
    } else if (!word.empty()) {
      settings[flag].push_back(word);
    }
  }
  return settings;
}

inline std::vector<float> floats_of(std::string_view fp32_bytes) {
  std::vector<float> values(fp32_bytes.size() / sizeof(float));
  std::memcpy(values.data(), fp32_bytes.data(), fp32_bytes.size());
  return values;
}

// NaN if either holds one, so that no comparison with the result passes.
inline double largest_difference(std::span<const float> a, std::span<const float> b) {
  MEGALITH_CHECK(a.size() == b.size());
  double largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double difference = std::abs(double(a[i]) - b[i]);
    if (std::isnan(difference)) return difference;
    largest = std::max(largest, difference);
  }
  return largest;
}

inline std::string gathered_bytes(const ParamStore& params, const NamedTensor& layout, Role role) {
  std::string bytes;
  ShardGatherer gatherer(params, Mesh::single());
  for (const ShardGatherer::Piece& piece : gatherer.pieces(layout, role)) {
    gatherer.collect(piece, 0);
    gatherer.emit(piece, [&](std::string_view part) { bytes += part; });
  }
  return bytes;
}

// A small model, with memory to spare for whatever a test does with it.
struct ModelRig {
  // The strict back end pays for every page at every wait, so this is no more lavish than it must
  // be.
  static MemoryPlan room_for(const ModelSpec& spec) {
    const int64_t room =
        spec.hidden_size * spec.hidden_size * 1536 * std::max<int64_t>(2, spec.layers());
    const int64_t staging = 8 << 20;
    return {room, room, staging + room, staging + room};
  }

  ModelRig(const std::string& backend_name, const ModelSpec& spec, const ModelOptions& options)
      : backend(make_test_backend(backend_name)),
        workspace(*backend, room_for(spec), ""),
        model(spec, options, workspace) {}

  std::vector<float> read(ConstTensor fp32) const {
    std::vector<float> values(fp32.size());
    workspace.queue().run(
        op::Copy{fp32, Tensor::on_host(values.data(), fp32.type(), fp32.shape())});
    workspace.queue().wait();
    return values;
  }

  void write(const std::vector<float>& values, Tensor fp32) const {
    workspace.queue().run(
        op::Copy{ConstTensor::on_host(values.data(), fp32.type(), fp32.shape()), fp32});
    workspace.queue().wait();
  }

  // Without alignment rows.
  Tensor logical(Param param, Role role) const {
    const ParamTable& table = model.params().table();
    const Tensor flat = (*model.params().bucket_of(param))[role].at(table.position(param).span);
    return flat.as(flat.type(), table[param].shape);
  }

  // The bytes of each tensor, by name, as a family's files would hold them. Buffers are left out.
  std::map<std::string, std::string> as_saved(const Naming& naming, Role role) const {
    std::map<std::string, std::string> tensors;
    for (const NamedTensor& layout : name_tensors(naming, model.spec(), model.params().table())) {
      if (model.params().table()[layout.param].is_buffer) continue;
      tensors[layout.name] = gathered_bytes(model.params(), layout, role);
    }
    EXPECT_FALSE(tensors.empty()) << "frozen parameters are not saved";
    return tensors;
  }

  std::unique_ptr<Backend> backend;
  Workspace workspace;
  Model model;
};

}  // namespace megalith
