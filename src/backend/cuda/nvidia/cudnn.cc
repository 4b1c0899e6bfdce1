// The one file that sees cuDNN's front end, which is slow to compile.
#include "backend/cuda/nvidia/cudnn.h"

#include <cudnn_frontend.h>

namespace megalith::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

void check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail("cuDNN failed while {}: {}; CUDNN_LOGLEVEL_DBG=1 CUDNN_LOGDEST_DBG=stderr says more", doing,
       cudnnGetErrorString(status));
}

void check(fe::error_t status, const char* doing) {
  if (status.is_bad()) fail("cuDNN failed while {}: {}", doing, status.get_message());
}

// On Hopper, this variable is the front end's only switch between the two repeatable passes. It is
// added as the module loads, since only replacing one is safe while NCCL's threads read theirs.
int allow_kept_scores(bool allowed) {
  return setenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", allowed ? "-1" : "0", /*replace=*/1);
}
[[maybe_unused]] const int kAddedAtLoad = allow_kept_scores(true);

fe::DataType_t half_type(DType type) {
  return type == DType::kBF16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF;
}

// Translates an SdpaGraph for cuDNN's front end. An operand's number is its uid.
class GraphWriter {
 public:
  GraphWriter(const SdpaGraph& ours, fe::graph::Graph& theirs) : ours_(ours), theirs_(theirs) {}

  void write() {
    if (ours_.has(kKeyPages)) return write_paged();
    ours_.pass == SdpaPass::kForward ? write_forward() : write_backward();
  }

 private:
  void write_forward() {
    auto settings = common<fe::graph::SDPA_attributes>();
    settings.set_causal_mask(true).set_generate_stats(true);
    const auto [out, log_sums] = theirs_.sdpa(input(kQ), input(kK), input(kV), settings);
    output(out, kOut);
    output(log_sums, kLogSums);
  }

  void write_backward() {
    auto settings = common<fe::graph::SDPA_backward_attributes>();
    settings.set_causal_mask(true).set_deterministic_algorithm(ours_.pass != SdpaPass::kAnyOrder);
    if (const int64_t tokens = ours_.ragged_tokens; tokens > 0)
      settings.set_max_total_seq_len_q(tokens).set_max_total_seq_len_kv(tokens);
    const auto [dq, dk, dv] = theirs_.sdpa_backward(input(kQ), input(kK), input(kV), input(kOut),
                                                    input(kDOut), input(kLogSums), settings);
    output(dq, kDQ);
    output(dk, kDK);
    output(dv, kDV);
  }

  void write_paged() {
    const auto tokens_of = [&](SdpaOperand operand) { return ours_.operands.at(operand).sizes[2]; };
    auto settings = common<fe::graph::SDPA_attributes>();
    settings.set_generate_stats(false)
        .set_paged_attention_k_table(input(kKeyPages))
        .set_paged_attention_v_table(input(kValuePages))
        .set_paged_attention_max_seq_len_kv(int(tokens_of(kKeyPages) * tokens_of(kK)));
    // A single query sees all its keys, and cuDNN's kernels for decoding want no mask.
    if (tokens_of(kQ) > 1) settings.set_causal_mask_bottom_right(true);
    output(theirs_.sdpa(input(kQ), input(kK), input(kV), settings)[0], kOut);
  }

  // The two passes take the same settings, in two unrelated classes.
  template <typename Settings>
  Settings common() {
    Settings settings;
    settings.set_name("attention").set_attn_scale(ours_.scale);
    // Masks the keys at or before query - bound, so the bound is the count of keys seen.
    if (ours_.window > 0) settings.set_diagonal_band_left_bound(int(ours_.window));
    if (ours_.has(kBias)) settings.set_bias(input(kBias));
    if (ours_.has(kSeed)) settings.set_dropout(ours_.dropout, input(kSeed), input(kSeedOffset));
    if (ours_.has(kKeyLengths)) {
      settings.set_padding_mask(true)
          .set_seq_len_q(input(kQueryLengths))
          .set_seq_len_kv(input(kKeyLengths));
    }
    return settings;
  }

  fe::DataType_t type_of(SdpaOperand operand) const {
    if (operand >= kSeed) return fe::DataType_t::INT64;
    if (operand >= kQueryLengths) return fe::DataType_t::INT32;
    if (operand == kLogSums) return fe::DataType_t::FLOAT;
    return half_type(ours_.type);
  }

  void lay_out(fe::graph::Tensor_attributes& tensor, SdpaOperand operand) {
    const auto& [sizes, strides, offsets] = ours_.operands.at(operand);
    tensor.set_uid(operand)
        .set_name(std::to_string(operand))
        .set_data_type(type_of(operand))
        .set_dim({sizes.begin(), sizes.end()})
        .set_stride({strides.begin(), strides.end()});
    if (offsets) tensor.set_ragged_offset(input(*offsets));
  }

  Node input(SdpaOperand operand) {
    if (!inputs_.contains(operand)) {
      fe::graph::Tensor_attributes tensor;
      lay_out(tensor, operand);
      inputs_[operand] = theirs_.tensor(tensor);
    }
    return inputs_[operand];
  }

  void output(const Node& node, SdpaOperand operand) { lay_out(node->set_output(true), operand); }

  const SdpaGraph& ours_;
  fe::graph::Graph& theirs_;
  std::map<SdpaOperand, Node> inputs_;
};

// One rank's handle on cuDNN, with the plans that it has built for graphs of one kind.
template <typename Graph>
class Planner {
 public:
  Planner(int sm, std::shared_ptr<fe::DeviceProperties> absent_device)
      : sm_(sm), absent_device_(std::move(absent_device)) {}
  Planner(const Planner&) = delete;
  ~Planner() {
    plans_.clear();
    if (handle_) cudnnDestroy(handle_);
  }

  int sm() const { return sm_; }

  // write(their graph) translates ours, the first time that it is seen.
  template <typename Write>
  const GraphPlan& plan(const Graph& graph, const Write& write) {
    const auto [entry, is_new] = plans_.try_emplace(graph);
    Plan& plan = entry->second;
    if (!is_new) return plan;

    fe::graph::Graph& theirs = *plan.graph;
    theirs.set_sm_version(sm_);  // First, since a node copies it when it is made.
    if (absent_device_) theirs.set_device_properties(absent_device_);
    theirs.set_io_data_type(half_type(graph.type))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    write(theirs);
    const std::vector modes{fe::HeurMode_t::A};
    auto status = absent_device_ ? theirs.build(modes) : theirs.build(handle(), modes);
    if (status.is_bad()) {
      plan.refusal = status.get_message();
    } else {
      check(theirs.get_workspace_size(plan.workspace_bytes), "sizing its workspace");
    }
    return plan;
  }

  void run(const Graph& graph, std::unordered_map<int64_t, void*> pointers, Tensor workspace,
           Stream& stream, const char* doing) {
    check(cudnnSetStream(handle(), stream.handle()), "choosing a stream");
    check(plans_.at(graph).graph->execute(handle(), pointers, workspace.data<void>()), doing);
  }

 private:
  struct Plan : GraphPlan {
    std::shared_ptr<fe::graph::Graph> graph = std::make_shared<fe::graph::Graph>();
  };

  // Made when first needed, which a run in fp32 never does.
  cudnnHandle_t handle() {
    if (!handle_) check(cudnnCreate(&handle_), "starting");
    return handle_;
  }

  int sm_;
  std::shared_ptr<fe::DeviceProperties> absent_device_;
  cudnnHandle_t handle_ = nullptr;
  std::map<Graph, Plan> plans_;
};

class Cudnn final : public SdpaLibrary {
 public:
  Cudnn(int sm, std::shared_ptr<fe::DeviceProperties> absent_device)
      : planner_(sm, std::move(absent_device)) {}

  GpuProperties gpu() const override { return {planner_.sm(), int(cudnnGetVersion())}; }

  const GraphPlan& plan(const SdpaGraph& graph) override {
    return planner_.plan(graph, [&](fe::graph::Graph& theirs) {
      GraphWriter(graph, theirs).write();
      allow_kept_scores(graph.pass != SdpaPass::kOrdered);
    });
  }

  void run(const Sdpa& sdpa, Tensor workspace, Stream& stream) override {
    std::unordered_map<int64_t, void*> pointers;
    for (const auto& [operand, tensor] : sdpa.data) pointers[operand] = tensor.data<void>();
    planner_.run(sdpa.graph, std::move(pointers), workspace, stream, "running attention");
  }

 private:
  Planner<SdpaGraph> planner_;
};

class GroupedGemms final : public GroupedGemmLibrary {
 public:
  GroupedGemms(int sm, std::shared_ptr<fe::DeviceProperties> absent_device)
      : planner_(sm, std::move(absent_device)) {}

  const GraphPlan& plan(const GroupedGraph& g) override {
    return planner_.plan(g, [&](fe::graph::Graph& theirs) {
      using Sizes = std::vector<int64_t>;
      const auto input = [&](Uid uid, const Sizes& sizes, const Sizes& strides) {
        return theirs.tensor(
            fe::graph::Tensor_attributes()
                .set_uid(uid)
                .set_dim(sizes)
                .set_stride(strides)
                .set_data_type(uid == kOffsets ? fe::DataType_t::INT32 : half_type(g.type)));
      };
      const int64_t matrix = g.depth * g.width;
      const Node rows = input(kRows, {1, g.rows, g.depth}, {g.rows * g.depth, g.depth, 1});
      const Node weights =
          input(kWeights, {g.experts, g.depth, g.width},
                g.transposes_weights ? Sizes{matrix, 1, g.depth} : Sizes{matrix, g.width, 1});
      const Node offsets = input(kOffsets, {g.experts, 1, 1}, {1, 1, 1});
      theirs
          .moe_grouped_matmul(rows, weights, offsets, nullptr, nullptr,
                              fe::graph::Moe_grouped_matmul_attributes().set_compute_data_type(
                                  fe::DataType_t::FLOAT))
          ->set_output(true)
          .set_uid(kResult)
          .set_data_type(half_type(g.type));
    });
  }

  void run(const GroupedGraph& graph, const op::GroupedMatMul& op, Tensor workspace,
           Stream& stream) override {
    const auto at = [](ConstTensor tensor) { return reinterpret_cast<void*>(tensor.address()); };
    planner_.run(graph,
                 {{kRows, at(op.a)},
                  {kWeights, at(op.b)},
                  {kOffsets, at(op.order.offsets)},
                  {kResult, at(op.c)}},
                 workspace, stream, "multiplying by the experts");
  }

 private:
  enum Uid : int64_t { kRows = 1, kWeights, kOffsets, kResult };

  Planner<GroupedGraph> planner_;
};

std::shared_ptr<fe::DeviceProperties> absent_device(const std::string& properties) {
  auto device = std::make_shared<fe::DeviceProperties>();
  check(device->deserialize({properties.begin(), properties.end()}), "reading a GPU's properties");
  return device;
}

}  // namespace

std::unique_ptr<SdpaLibrary> open_cudnn(int sm) { return std::make_unique<Cudnn>(sm, nullptr); }
std::unique_ptr<GroupedGemmLibrary> open_grouped_gemms(int sm) {
  return std::make_unique<GroupedGemms>(sm, nullptr);
}

std::unique_ptr<SdpaLibrary> open_cudnn_without_device(int sm, const std::string& properties) {
  return std::make_unique<Cudnn>(sm, absent_device(properties));
}

std::unique_ptr<GroupedGemmLibrary> open_grouped_gemms_without_device(
    int sm, const std::string& properties) {
  return std::make_unique<GroupedGemms>(sm, absent_device(properties));
}

}  // namespace megalith::cuda
