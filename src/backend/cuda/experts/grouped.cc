#include "backend/cuda/experts/grouped.h"

#include "backend/cuda/kernels.h"

namespace megalith::cuda {
namespace {

void multiply_each(const op::GroupedMatMul& op, GemmLibrary& library, Stream& stream) {
  const auto run = [&]<typename Step>(const Step& step) {
    if constexpr (std::is_same_v<Step, op::MatMul>) {
      multiply(step, library, stream);
    } else {
      execute(step, stream);
    }
  };
  const op::SortByExpert& order = op.order;
  if (stream.preparing) {  // The largest matmul, and one of the smallest and least aligned.
    op.run_expert(0, 0, op.a.rows(), run);
    return op.run_expert(order.experts() - 1, op.a.rows() - order.multiple, order.multiple, run);
  }
  std::vector<int32_t> offsets(order.offsets.size());
  execute(
      op::Copy{order.offsets, Tensor::on_host(offsets.data(), DType::kI32, order.offsets.shape())},
      stream);
  stream.record()->wait();
  for (int64_t expert = 0; expert < order.experts(); ++expert) {
    if (const int64_t count = offsets[expert + 1] - offsets[expert]; count > 0)
      op.run_expert(expert, offsets[expert], count, run);
  }
}

}  // namespace

void multiply(const op::GroupedMatMul& op, GroupedGemmLibrary& cudnn, GemmLibrary& cublaslt,
              Stream& stream) {
  const std::optional<GroupedGraph> graph = describe_grouped(op);
  // cuDNN borrows cuBLASLt's workspace, so the memory plan is the same for both.
  if (!graph || cudnn.plan(*graph).refusal ||
      cudnn.plan(*graph).workspace_bytes > kGemmWorkspaceBytes)
    return multiply_each(op, cublaslt, stream);
  const Tensor workspace(reinterpret_cast<uintptr_t>(stream.scratch(kGemmWorkspaceBytes)),
                         DType::kU8, kGemmWorkspaceBytes, Memory::kDevice);
  if (!stream.preparing) cudnn.run(*graph, op, workspace, stream);
}

}  // namespace megalith::cuda
