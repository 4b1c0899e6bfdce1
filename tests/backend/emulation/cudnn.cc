// In place of cuDNN: an attention that knows nothing of our tensors, and goes only by the graph
// that the library would be given. It makes the refusals that set the kinds of card apart, and
// also refuses wide heads, so that our own kernels get them.
#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "backend/cuda/attention/sdpa_library.h"
#include "backend/cuda/experts/grouped.h"
#include "controls.h"
#include "elements.h"

namespace megalith::cuda {
namespace {

using emulation::controls;
using emulation::read;
using emulation::write;

thread_local std::set<std::string> graphs_run;

std::optional<std::string> refusal_of(const SdpaGraph& graph, GpuProperties gpu) {
  for (const SdpaOperand operand : {kQ, kK, kV, kOut}) {
    const Strided& heads = graph.operands.at(operand);
    MEGALITH_CHECK(heads.strides[3] == 1 && heads.sizes[3] % 8 == 0 && size_of(graph.type) == 2);
  }
  const auto [sequences, heads, length, size] = graph.operands.at(kQ).sizes;
  MEGALITH_CHECK(!graph.has(kBias) || graph.operands.at(kBias).strides[2] % 8 == 0);
  if (size > 256) return "no engine for such heads";
  if (graph.pass == SdpaPass::kForward) return std::nullopt;
  const bool is_deepseeks =
      size == 192 && graph.operands.at(kV).sizes[3] == 128 && gpu.has_own_kernels();
  if (!controls.cudnn_has_backward || (size > 128 && !is_deepseeks) || length == 1)
    return "no backward engine";
  if (gpu.is_blackwell() && graph.has(kBias)) return "no engine with a bias";
  if (!gpu.has_own_kernels() && graph.has(kLogSumOffsets)) return "no ragged statistics";
  if (gpu.sm == 120 && graph.has(kQkvOffsets)) return "no ragged backward engine";
  if (graph.pass == SdpaPass::kAnyOrder) return std::nullopt;
  if (gpu.is_blackwell() ? graph.dropout > 0 : !gpu.has_own_kernels() && graph.has(kQkvOffsets))
    return "no deterministic engine";
  return std::nullopt;
}

class Call {
 public:
  explicit Call(const Sdpa& sdpa) : graph_(sdpa.graph), data_(sdpa.data) {
    for (const auto& [operand, tensor] : data_) MEGALITH_CHECK(tensor.address() % 16 == 0);
  }

  void run() {
    const auto [sequences, heads, longest, size] = layout(kQ).sizes;
    const int64_t group = heads / layout(kK).sizes[1];
    for (int64_t b = 0; b < sequences; ++b) {
      const int64_t queries = graph_.has(kQueryLengths) ? int32_at(kQueryLengths, b) : longest;
      const int64_t keys = graph_.has(kKeyLengths) ? int32_at(kKeyLengths, b) : longest;
      MEGALITH_CHECK(queries <= longest && (paged() ? queries <= keys : queries == keys));
      for (int64_t kv = 0; kv < heads / group; ++kv) {
        Keys held{load_keys(kK, kKeyPages, b, kv, keys), load_keys(kV, kValuePages, b, kv, keys)};
        held.d_keys = Rows(keys, Row(size));
        held.d_values = Rows(keys, Row(layout(kV).sizes[3]));
        for (int64_t i = 0; i < group * queries; ++i)
          attend(b, kv * group + i / queries, i % queries, i % queries + keys - queries, held);
        for (int64_t s = 0; s < keys && backward(); ++s) {
          store(kDK, b, kv, s, held.d_keys[s]);
          store(kDV, b, kv, s, held.d_values[s]);
        }
      }
    }
  }

 private:
  using Row = std::vector<double>;
  using Rows = std::vector<Row>;
  struct Keys {
    Rows keys, values, d_keys, d_values;
  };

  bool paged() const { return graph_.has(kKeyPages); }
  bool backward() const { return graph_.pass != SdpaPass::kForward; }
  const Strided& layout(SdpaOperand operand) const { return graph_.operands.at(operand); }
  int32_t int32_at(SdpaOperand operand, int64_t i) const {
    return data_.at(operand).data<int32_t>()[i];
  }
  int64_t int64_at(SdpaOperand operand, int64_t i) const {
    return data_.at(operand).data<int64_t>()[i];
  }
  DType type_of(SdpaOperand operand) const {
    return operand == kLogSums ? DType::kF32 : graph_.type;
  }

  int64_t place(SdpaOperand operand, int64_t b, int64_t h, int64_t t) const {
    const auto& [sizes, strides, offsets] = layout(operand);
    MEGALITH_CHECK(b >= 0 && b < sizes[0] && h < sizes[1] && t < sizes[2]);
    return (offsets ? int64_at(*offsets, b) : b * strides[0]) + h * strides[1] + t * strides[2];
  }

  Row load(SdpaOperand operand, int64_t b, int64_t h, int64_t t) const {
    Row row(layout(operand).sizes[3]);
    const void* const data = data_.at(operand).data<void>();
    for (int64_t at = place(operand, b, h, t); double& x : row)
      x = read(data, type_of(operand), at++);
    return row;
  }

  void store(SdpaOperand operand, int64_t b, int64_t h, int64_t t, const Row& row) const {
    void* const data = data_.at(operand).data<void>();
    for (int64_t at = place(operand, b, h, t); const double x : row)
      write(data, type_of(operand), at++, x);
  }

  // The real kernels read tiles of up to 128 keys, and multiply the values past the end by zero.
  Rows load_keys(SdpaOperand operand, SdpaOperand table, int64_t b, int64_t h, int64_t keys) const {
    Rows rows;
    for (int64_t s = 0; s < keys && !paged(); ++s) rows.push_back(load(operand, b, h, s));
    if (!paged()) return rows;
    const int64_t page = layout(operand).sizes[2];
    for (int64_t s = 0; s < std::min(round_up(keys, 128), page * layout(table).sizes[2]); ++s) {
      const int32_t number = int32_at(table, place(table, b, 0, s / page));
      rows.push_back(load(operand, number, h, s % page));
      if (number >= controls.cudnn_reaches_pages) std::ranges::fill(rows.back(), 0);
      MEGALITH_CHECK(std::ranges::all_of(rows.back(), [](double x) { return std::isfinite(x); }));
    }
    return rows;
  }

  double kept(int64_t b, int64_t h, int64_t t, int64_t s) const {
    if (!graph_.has(kSeed)) return 1;
    const auto seed = uint64_t(int64_at(kSeed, 0) + int64_at(kSeedOffset, 0));
    const auto words = draw({uint32_t(seed), uint32_t(seed >> 32)}, s, t, b << 16 | h);
    return uniform(words[0]) < graph_.dropout ? 0 : 1 / (1.0 - graph_.dropout);
  }

  static double dot(const Row& a, const Row& b) {
    double sum = 0;
    for (size_t c = 0; c < a.size(); ++c) sum += a[c] * b[c];
    return sum;
  }
  static void add(Row& sums, double factor, const Row& row) {
    for (size_t c = 0; c < row.size(); ++c) sums[c] += factor * row[c];
  }

  // Query t of its sequence, whose own key is `last`.
  void attend(int64_t b, int64_t h, int64_t t, int64_t last, Keys& held) const {
    const int64_t first = graph_.window > 0 ? std::max<int64_t>(0, last - graph_.window + 1) : 0;
    const Row query = load(kQ, b, h, t);
    const Row bias = graph_.has(kBias) ? load(kBias, b, 0, t) : Row(last + 1);
    Row odds(last + 1), sums(layout(backward() ? kDQ : kOut).sizes[3]);
    double total = 0;
    for (int64_t s = first; s <= last; ++s)
      total += odds[s] = std::exp(graph_.scale * dot(query, held.keys[s]) + bias[s]);

    if (!backward()) {
      for (int64_t s = first; s <= last; ++s)
        add(sums, odds[s] / total * kept(b, h, t, s), held.values[s]);
      store(kOut, b, h, t, sums);
      if (graph_.has(kLogSums)) store(kLogSums, b, h, t, {std::log(total)});
      return;
    }
    const Row d_out = load(kDOut, b, h, t);
    const double mean = dot(d_out, load(kOut, b, h, t));
    total = std::exp(load(kLogSums, b, h, t)[0]);
    for (int64_t s = first; s <= last; ++s) {
      const double p = odds[s] / total, factor = kept(b, h, t, s);
      const double d_score = graph_.scale * p * (factor * dot(d_out, held.values[s]) - mean);
      add(sums, d_score, held.keys[s]);
      add(held.d_keys[s], d_score, query);
      add(held.d_values[s], p * factor, d_out);
    }
    store(kDQ, b, h, t, sums);
  }

  const SdpaGraph& graph_;
  const std::map<SdpaOperand, Tensor>& data_;
};

class EmulatedCudnn final : public SdpaLibrary {
 public:
  explicit EmulatedCudnn(int sm) : gpu_{sm, controls.cudnn_version} {}

 private:
  GpuProperties gpu() const override { return gpu_; }

  const GraphPlan& plan(const SdpaGraph& graph) override {
    if (plans_.contains(graph)) return plans_.at(graph);
    ++std::atomic_ref(controls.cudnn_plans);
    const auto [sequences, heads, length, size] = graph.operands.at(kQ).sizes;
    const int64_t kept = graph.pass == SdpaPass::kKeptScores ? length * length : 0;
    return plans_[graph] = {refusal_of(graph, gpu_),
                            sequences * heads * (length + kept * controls.kept_score_bytes)};
  }

  void run(const Sdpa& sdpa, Tensor workspace, Stream& stream) override {
    const GraphPlan& plan = plans_.at(sdpa.graph);
    MEGALITH_CHECK(!plan.refusal && workspace.bytes() >= plan.workspace_bytes);
    // A backward pass has a kernel before it and after it, and sums grouped heads' dK and dV.
    if (emulation::counted_instead(sdpa.graph.pass == SdpaPass::kForward ? 1 : 5)) return;
    std::fill_n(workspace.data<char>(), plan.workspace_bytes, '\xFF');
    check(emulation::note_work(stream.handle()), "running attention");
    graphs_run.insert(fmt::format(
        "{} {}",
        sdpa.graph.has(kKeyPages)     ? "paged"
        : sdpa.graph.has(kQkvOffsets) ? "ragged"
        : sdpa.graph.has(kBias)       ? "masked"
                                      : "dense",
        std::array{"forward", "any order", "kept scores", "ordered"}.at(size_t(sdpa.graph.pass))));
    Call(sdpa).run();
  }

  GpuProperties gpu_;
  std::map<SdpaGraph, GraphPlan> plans_;
};

// As the real one does on Hopper, it takes the weights in only one order.
class EmulatedGroupedGemms final : public GroupedGemmLibrary {
  const GraphPlan& plan(const GroupedGraph& graph) override {
    MEGALITH_CHECK(size_of(graph.type) == 2 && graph.depth % 8 == 0 && graph.width % 8 == 0);
    const auto [entry, is_new] = plans_.try_emplace(graph, GraphPlan{{}, 512});
    if (is_new) ++std::atomic_ref(controls.cudnn_plans);
    if (!graph.transposes_weights && controls.sm < 100) entry->second.refusal = "no engine";
    return entry->second;
  }

  void run(const GroupedGraph& graph, const op::GroupedMatMul& op, Tensor workspace,
           Stream& stream) override {
    MEGALITH_CHECK(!plans_.at(graph).refusal &&
                   workspace.bytes() >= plans_.at(graph).workspace_bytes);
    if (emulation::counted_instead(1)) return;
    check(emulation::note_work(stream.handle()), "multiplying by experts");
    graphs_run.insert(graph.transposes_weights ? "grouped output" : "grouped input gradient");
    const int32_t* starts = op.order.offsets.data<int32_t>();
    for (int64_t row = 0; row < graph.rows; ++row) {
      const int64_t expert = std::upper_bound(starts, starts + graph.experts, row) - starts - 1;
      for (int64_t n = 0; n < graph.width; ++n) {
        double sum = 0;
        for (int64_t k = 0; k < graph.depth; ++k) {
          const int64_t at = graph.transposes_weights ? n * graph.depth + k : k * graph.width + n;
          sum += read(op.a.data<void>(), graph.type, row * graph.depth + k) *
                 read(op.b.data<void>(), graph.type, expert * graph.depth * graph.width + at);
        }
        write(op.c.data<void>(), graph.type, row * graph.width + n, sum);
      }
    }
  }

  std::map<GroupedGraph, GraphPlan> plans_;
};

}  // namespace

std::unique_ptr<GroupedGemmLibrary> open_grouped_gemms(int) {
  return std::make_unique<EmulatedGroupedGemms>();
}
std::unique_ptr<SdpaLibrary> open_cudnn(int sm) { return std::make_unique<EmulatedCudnn>(sm); }
std::string library_versions() { return "reference libraries"; }

}  // namespace megalith::cuda

std::set<std::string> emulation::take_graphs() {
  return std::exchange(megalith::cuda::graphs_run, {});
}
