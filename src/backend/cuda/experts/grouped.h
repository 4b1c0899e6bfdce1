// The experts' matmuls on a GPU. cuDNN reads the experts' counts on the device, but has only some
// forms of the matmul. cuBLASLt has them all, one expert at a time, and the host must wait for the
// counts.
#pragma once

#include "backend/cuda/attention/sdpa_library.h"

namespace megalith::cuda {

// [rows, depth] by each expert's [depth, width]. The last expert has all the rows that are left.
struct GroupedGraph {
  DType type;
  int64_t experts, rows, depth, width;
  bool transposes_weights;  // Each is stored as [width, depth].

  auto operator<=>(const GroupedGraph&) const = default;
};

// Empty if cuDNN has no such graph.
inline std::optional<GroupedGraph> describe_grouped(const op::GroupedMatMul& op) {
  using Form = op::GroupedMatMul::Form;
  const GroupedGraph graph{op.a.type(),    op.order.experts(), op.a.rows(),
                           op.a.columns(), op.c.columns(),     op.form == Form::kOutput};
  const bool suits = op.form != Form::kWeightGradient && !op.fp8 && graph.type != DType::kF32 &&
                     graph.depth % 8 == 0 && graph.width % 8 == 0;
  return suits && !op.accumulate && op.scale == 1 && op.recurs && op.order.uses_every_row()
             ? std::optional(graph)
             : std::nullopt;
}

// The interface to cuDNN's grouped matmul, which tests can replace.
class GroupedGemmLibrary {
 public:
  virtual ~GroupedGemmLibrary() = default;
  virtual const GraphPlan& plan(const GroupedGraph& graph) = 0;  // Built once.
  virtual void run(const GroupedGraph& graph, const op::GroupedMatMul& op, Tensor workspace,
                   Stream& stream) = 0;
};

std::unique_ptr<GroupedGemmLibrary> open_grouped_gemms(int sm);

void multiply(const op::GroupedMatMul& op, GroupedGemmLibrary& cudnn, GemmLibrary& cublaslt,
              Stream& stream);

}  // namespace megalith::cuda
