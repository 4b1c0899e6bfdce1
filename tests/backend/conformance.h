// The fixture of the conformance suite: one test body for every back end and every type.
#pragma once

#include <gtest/gtest.h>

#include <random>

#include "backend/backend.h"
#include "backend/reference.h"

namespace megalith {

using reference::Matrix;

struct Subject {
  std::string name;
  std::function<std::unique_ptr<Backend>()> open;
};

void PrintTo(const Subject& subject, std::ostream* out);  // In place of its bytes.

// The back ends that this test program tries.
std::vector<Subject> subjects();

// A device tensor with its exact values.
struct Operand : Matrix {
  Tensor tensor;
};

class Conformance : public testing::TestWithParam<std::tuple<Subject, DType>> {
 public:
  static std::string name_of_case(const testing::TestParamInfo<ParamType>& info) {
    return fmt::format("{}_{}", std::get<0>(info.param).name, name_of(std::get<1>(info.param)));
  }

 protected:
  void SetUp() override;
  void TearDown() override;

  static DType type() { return std::get<DType>(GetParam()); }
  // Half a unit in the last place, relative to the value.
  static double rounding(DType type);

  // Each tensor is its own allocation, so that a sanitizer sees any overrun.
  Operand put(const Matrix& values, DType type = Conformance::type());
  Operand random(Shape shape, double std_dev = 1, DType type = Conformance::type());
  Tensor blank(Shape shape, DType type = Conformance::type());  // Full of NaNs.
  Tensor upload(const void* data, DType type, Shape shape);
  Tensor put_ids(const std::vector<int32_t>& ids);
  std::vector<int32_t> random_ids(int64_t count, int32_t limit);
  Tensor blank_ids(Shape shape) {
    return upload(std::vector<int32_t>(shape.size(), -1).data(), DType::kI32, shape);
  }
  Matrix get(ConstTensor tensor);
  std::vector<int32_t> get_ids(ConstTensor tensor) {
    const Buffer host = backend_->allocate(tensor.bytes(), Memory::kHost);
    run(op::Copy{tensor, host.tensor().as(DType::kI32, tensor.shape())});
    queue_->wait();
    const std::span ids = host.tensor().host<int32_t>();
    return {ids.begin(), ids.end()};
  }

  void run(const Op& op) { queue_->run(op); }

  // Allows the rounding of the tensor's type, and `slack` times (1 + the value's size) for the
  // fp32 arithmetic before it.
  testing::AssertionResult near(ConstTensor actual, const Matrix& expected, double slack = 2e-6);

  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Queue> queue_;

 private:
  std::mt19937 generator_{1};
};

}  // namespace megalith
