#include "backend/conformance.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"

namespace megalith {

void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

INSTANTIATE_TEST_SUITE_P(Every, Conformance,
                         testing::Combine(testing::ValuesIn(subjects()),
                                          testing::Values(DType::kF32, DType::kBF16, DType::kF16)),
                         Conformance::name_of_case);

void Conformance::SetUp() {
  backend_ = std::get<Subject>(GetParam()).open();
  queue_ = backend_->make_queue();
}

void Conformance::TearDown() {
  if (queue_) queue_->wait();
  use_instruction_set(instruction_sets().front());
}

double Conformance::rounding(DType type) {
  return type == DType::kBF16 ? 0x1p-8 : type == DType::kF16 ? 0x1p-11 : 0x1p-24;
}

Tensor Conformance::upload(const void* data, DType type, Shape shape) {
  buffers_.push_back(backend_->allocate(shape.size() * size_of(type), Memory::kDevice));
  const Tensor tensor = buffers_.back().tensor().as(type, shape);
  run(op::Copy{ConstTensor::on_host(data, type, shape), tensor});
  queue_->wait();
  return tensor;
}

Operand Conformance::put(const Matrix& values, DType type) {
  const std::vector<float> singles(values.values.begin(), values.values.end());
  std::vector<uint16_t> halves(singles.size());
  std::ranges::transform(singles, halves.begin(), type == DType::kBF16 ? to_bf16 : to_f16);
  const void* data = type == DType::kF32 ? static_cast<const void*>(singles.data()) : halves.data();
  return {reference::rounded(values, type), upload(data, type, values.shape)};
}

Operand Conformance::random(Shape shape, double std_dev, DType type) {
  Matrix values(shape);
  const double scale = std_dev * std::sqrt(3) / 0x1p31;  // Uniform.
  for (double& value : values.values) value = (double(generator_()) - 0x1p31) * scale;
  return put(values, type);
}

Tensor Conformance::blank(Shape shape, DType type) {
  return upload(std::string(shape.size() * size_of(type), '\xFF').data(), type, shape);
}

Tensor Conformance::put_ids(const std::vector<int32_t>& ids) {
  return upload(ids.data(), DType::kI32, std::ssize(ids));
}

std::vector<int32_t> Conformance::random_ids(int64_t count, int32_t limit) {
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = int32_t(generator_() % limit);
  return ids;
}

Matrix Conformance::get(ConstTensor tensor) {
  std::vector<float> singles(tensor.size());
  std::vector<uint16_t> halves(tensor.size());
  const bool wide = tensor.type() == DType::kF32;
  void* data = wide ? static_cast<void*>(singles.data()) : halves.data();
  run(op::Copy{tensor, Tensor::on_host(data, tensor.type(), tensor.shape())});
  queue_->wait();
  if (!wide) {
    std::ranges::transform(halves, singles.begin(),
                           tensor.type() == DType::kBF16 ? from_bf16 : from_f16);
  }
  Matrix values(tensor.shape());
  std::ranges::copy(singles, values.values.begin());
  return values;
}

testing::AssertionResult Conformance::near(ConstTensor actual, const Matrix& expected,
                                           double slack) {
  const Matrix got = get(actual);
  if (got.values.size() != expected.values.size())
    return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < got.values.size(); ++i) {
    const double want = expected.values[i];
    const double allowed = rounding(actual.type()) * std::abs(want) + slack * (1 + std::abs(want));
    if (!(std::abs(got.values[i] - want) <= allowed)) {
      return testing::AssertionFailure()
             << fmt::format("element ({}, {}) of {} is {}, not {} within {:.2g}", i / got.columns(),
                            i % got.columns(), got.shape.str(), got.values[i], want, allowed);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace megalith
