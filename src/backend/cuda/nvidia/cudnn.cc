// The one file that sees cuDNN's front end, which is slow to compile.
#include <cudnn_frontend.h>

#include <map>

#include "backend/cuda/kernels.h"
#include "backend/cuda/libraries.h"

namespace megalith::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

enum Uid : int64_t { kQ = 1, kK, kV, kOut, kLogSums, kDQ, kDK, kDV, kDOut, kSeed, kOffset };

constexpr int64_t kSeedBytes = 256;  // Ahead of cuDNN's workspace, which stays aligned.

void check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail("cuDNN failed while {}: {}; CUDNN_LOGLEVEL_DBG=1 CUDNN_LOGDEST_DBG=stderr says more", doing,
       cudnnGetErrorString(status));
}

void check(fe::error_t status, const char* doing) {
  if (status.is_bad()) fail("cuDNN failed while {}: {}", doing, status.get_message());
}

fe::graph::Tensor_attributes& lay_out(fe::graph::Tensor_attributes& tensor, Uid uid,
                                      const StridedHeads& heads) {
  return tensor.set_uid(uid)
      .set_name(std::to_string(uid))
      .set_dim({heads.sizes.begin(), heads.sizes.end()})
      .set_stride({heads.strides.begin(), heads.strides.end()});
}

// Tensors have the layout's 16-bit type unless they say otherwise.
std::shared_ptr<fe::graph::Graph> make_graph(const SdpaLayout& layout, SdpaPass pass) {
  auto graph = std::make_shared<fe::graph::Graph>();
  graph
      ->set_io_data_type(layout.type == DType::kBF16 ? fe::DataType_t::BFLOAT16
                                                     : fe::DataType_t::HALF)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](Uid uid, const StridedHeads& heads,
                         fe::DataType_t type = fe::DataType_t::NOT_SET) {
    fe::graph::Tensor_attributes tensor;
    return graph->tensor(lay_out(tensor, uid, heads).set_data_type(type));
  };
  const auto output = [](const Node& node, Uid uid, const StridedHeads& heads) {
    lay_out(*node, uid, heads).set_output(true);
  };
  // The two passes take the same settings, in two unrelated classes.
  const auto configured = [&](auto attributes) {
    attributes.set_name("attention").set_attn_scale(layout.scale).set_causal_mask(true);
    // Masks the keys at or before query - bound, so the bound is the count of keys seen.
    if (layout.window > 0) attributes.set_diagonal_band_left_bound(int(layout.window));
    if (layout.dropout > 0) {
      constexpr StridedHeads kScalar{{1, 1, 1, 1}, {1, 1, 1, 1}};
      attributes.set_dropout(layout.dropout, input(kSeed, kScalar, fe::DataType_t::INT64),
                             input(kOffset, kScalar, fe::DataType_t::INT64));
    }
    return attributes;
  };

  const Node q = input(kQ, layout.queries), k = input(kK, layout.keys), v = input(kV, layout.keys);
  if (pass == SdpaPass::kForward) {
    const auto [out, log_sums] =
        graph->sdpa(q, k, v, configured(fe::graph::SDPA_attributes()).set_generate_stats(true));
    output(out, kOut, layout.out);
    output(log_sums, kLogSums, layout.log_sums);
    log_sums->set_data_type(fe::DataType_t::FLOAT);
    return graph;
  }
  const auto [dq, dk, dv] =
      graph->sdpa_backward(q, k, v, input(kOut, layout.out), input(kDOut, layout.out),
                           input(kLogSums, layout.log_sums, fe::DataType_t::FLOAT),
                           configured(fe::graph::SDPA_backward_attributes())
                               .set_deterministic_algorithm(pass == SdpaPass::kRepeatableBackward));
  output(dq, kDQ, layout.queries);
  output(dk, kDK, layout.keys);
  output(dv, kDV, layout.keys);
  return graph;
}

class Cudnn final : public SdpaLibrary {
 public:
  Cudnn() { check(cudnnCreate(&library_), "starting"); }
  Cudnn(const Cudnn&) = delete;
  ~Cudnn() override {
    plans_.clear();
    cudnnDestroy(library_);
  }

  std::optional<std::string> plan(const SdpaLayout& layout, SdpaPass pass) override {
    const auto [entry, is_new] = plans_.try_emplace({layout, pass});
    Plan& plan = entry->second;
    if (!is_new) return plan.obstacle;
    plan.graph = make_graph(layout, pass);
    if (auto status = plan.graph->build(library_, {fe::HeurMode_t::A}); status.is_bad()) {
      const auto [sequences, heads, length, size] = layout.queries.sizes;
      plan.obstacle =
          fmt::format("it refuses {} sequences of {} with {} heads of {} in {}: {:.300}", sequences,
                      length, heads, size, name_of(layout.type), status.get_message());
    } else {
      check(plan.graph->get_workspace_size(plan.workspace_bytes), "sizing its workspace");
    }
    return plan.obstacle;
  }

  void run(const Sdpa& sdpa, SdpaPass pass, Stream& stream) override {
    const Plan& plan = plans_.at({sdpa.layout, pass});
    auto* scratch = static_cast<char*>(stream.scratch(kSeedBytes + plan.workspace_bytes));
    if (stream.rehearsing) return;

    std::unordered_map<int64_t, void*> pointers{{kQ, sdpa.queries},
                                                {kK, sdpa.keys},
                                                {kV, sdpa.values},
                                                {kOut, sdpa.out},
                                                {kLogSums, sdpa.log_sums}};
    if (pass != SdpaPass::kForward) {
      pointers.insert(
          {{kDQ, sdpa.d_queries}, {kDK, sdpa.d_keys}, {kDV, sdpa.d_values}, {kDOut, sdpa.d_out}});
    }
    if (sdpa.layout.dropout > 0) {
      auto* seed = reinterpret_cast<int64_t*>(scratch);
      write_seed(sdpa.seed, seed, stream);
      pointers.insert({{kSeed, seed}, {kOffset, seed + kOffsetIndex}});
    }
    check(cudnnSetStream(library_, stream.handle()), "choosing a stream");
    check(plan.graph->execute(library_, pointers, scratch + kSeedBytes), "running attention");
  }

 private:
  struct Plan {
    std::shared_ptr<fe::graph::Graph> graph;
    std::optional<std::string> obstacle;
    int64_t workspace_bytes = 0;
  };

  cudnnHandle_t library_ = nullptr;
  std::map<std::pair<SdpaLayout, SdpaPass>, Plan> plans_;
};

}  // namespace

std::unique_ptr<SdpaLibrary> open_cudnn() { return std::make_unique<Cudnn>(); }

}  // namespace megalith::cuda
