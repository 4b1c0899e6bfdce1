// Runs the operations of backend/by_element.h and backend/soft_merge.h.
#include "backend/by_element.h"

#include "backend/cpu/kernels.h"
#include "backend/soft_merge.h"

namespace megalith::cpu {
namespace {

template <DType kType>
class ScalarRow {
 public:
  explicit ScalarRow(ConstTensor tensor, int64_t row = 0)
      : data_(routing::row_of<Stored>(tensor, row)) {}

  float at(int64_t column) const {
    if constexpr (kType == DType::kF32) {
      return data_[column];
    } else {
      return kType == DType::kBF16 ? from_bf16(data_[column]) : from_f16(data_[column]);
    }
  }
  void set_at(int64_t column, float value) const {
    if constexpr (kType == DType::kF32) {
      data_[column] = value;
    } else {
      data_[column] = kType == DType::kBF16 ? to_bf16(value) : to_f16(value);
    }
  }

 private:
  using Stored = std::conditional_t<kType == DType::kF32, float, uint16_t>;
  Stored* data_;
};

template <typename Kernel>
void for_each_element(const Kernel& kernel, DType type, KernelContext& context) {
  constexpr int64_t kWorkOfAnElement = 64;  // In elements of a pointwise operation.
  const Shape extent = kernel.extent();
  const auto run = [&]<DType kType>() {
    context.for_each_row(extent.rows(), kWorkOfAnElement * extent.columns(), [&](int64_t row) {
      for (int64_t column = 0; column < extent.columns(); ++column)
        kernel.template compute<ScalarRow<kType>>(row, column);
    });
  };
  if (type == DType::kBF16) return run.template operator()<DType::kBF16>();
  if (type == DType::kF16) return run.template operator()<DType::kF16>();
  run.template operator()<DType::kF32>();
}

}  // namespace

void execute(const op::AttentionSinks& op, KernelContext& context) {
  for_each_element(by_element::Sinks{op}, op.sinks.type(), context);
}

void execute(const op::AttentionSinksBackward& op, KernelContext& context) {
  for_each_element(by_element::SinksBackward{op}, op.d_out.type(), context);
}

void execute(const op::JoinLatentHeads& op, KernelContext& context) {
  for_each_element(by_element::LatentHeads{op}, op.qkv.type(), context);
}

void execute(const op::ExpertBias& op, KernelContext& context) {
  for_each_element(by_element::Bias{op}, op.x.type(), context);
}

void execute(const op::ExpertBiasBackward& op, KernelContext& context) {
  for_each_element(by_element::BiasGradient{op}, op.forward.x.type(), context);
  for_each_element(by_element::BiasWeightGradient{op}, op.forward.x.type(), context);
}

void execute(const op::ScaleLastChannel& op, KernelContext& context) {
  for_each_element(soft_merge::LastChannels{op}, op.qkv.type(), context);
}

void execute(const op::SoftMerge& op, KernelContext& context) {
  for_each_element(soft_merge::Gates{op}, op.qkv.type(), context);
  for_each_element(soft_merge::Shares{op}, op.qkv.type(), context);
  for_each_element(soft_merge::Tallies{op}, op.qkv.type(), context);
  for_each_element(soft_merge::Means{op}, op.qkv.type(), context);
}

void execute(const op::SoftMergeBackward& op, KernelContext& context) {
  for_each_element(soft_merge::Terms{op}, op.d_qkv.type(), context);
  for_each_element(soft_merge::Gradients{op}, op.d_qkv.type(), context);
}

}  // namespace megalith::cpu
