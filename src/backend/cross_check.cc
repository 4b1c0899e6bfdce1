#include "backend/cross_check.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "backend/cpu/cpu_backend.h"

namespace megalith {
namespace {

// A back end that shows each result of each operation to `tap`, as bytes on the host. The tap may
// change them.
class Tapped final : public Backend {
 public:
  using Tap = std::function<void(std::string_view operation, DType type, std::string& bytes)>;
  Tapped(Backend& inner, Tap tap) : inner_(inner), tap_(std::move(tap)) {}

  std::string describe() const override { return inner_.describe(); }
  bool is_gpu() const override { return inner_.is_gpu(); }
  int64_t free_bytes() const override { return inner_.free_bytes(); }
  Buffer allocate(int64_t bytes, Memory memory) override { return inner_.allocate(bytes, memory); }
  std::unique_ptr<Queue> make_queue() override {
    return std::make_unique<TappedQueue>(inner_.make_queue(), tap_);
  }

 private:
  class TappedQueue final : public ImmediateQueue {
   public:
    TappedQueue(std::unique_ptr<Queue> inner, const Tap& tap)
        : inner_(std::move(inner)), tap_(tap) {}

   private:
    void submit(const Op& op) override {
      inner_->run(op);
      inner_->wait();
      if (std::holds_alternative<op::Copy>(op)) return;  // Every comparison is made by copies.
      std::visit(
          [&](const auto& o) {
            for (const op::Operand& operand : o.operands()) {
              if (operand.is_result && operand.tensor.bytes() > 0) show(o.kName, operand.tensor);
            }
          },
          op);
    }

    // The columns beside a submatrix may not have been written yet.
    void show(std::string_view operation, ConstSubmatrix result) {
      const Tensor whole(result.whole().address(), result.type(), result.whole().shape(),
                         Memory::kDevice);
      std::string all(whole.bytes(), '\0'), own;
      const Tensor copy = Tensor::on_host(all.data(), whole.type(), whole.shape());
      const int64_t size = size_of(whole.type()), run = result.columns() * size;
      const auto start = [&](int64_t row) {
        return (row * result.stride() + result.first()) * size;
      };
      inner_->run(op::Copy{whole, copy});
      inner_->wait();
      for (int64_t row = 0; row < result.rows(); ++row) own.append(all, start(row), run);
      tap_(operation, whole.type(), own);
      for (int64_t row = 0; row < result.rows(); ++row) own.copy(&all[start(row)], run, row * run);
      inner_->run(op::Copy{copy, whole});
      inner_->wait();
    }

    std::unique_ptr<Queue> inner_;
    const Tap& tap_;
  };

  Backend& inner_;
  Tap tap_;
};

std::vector<float> widened(DType type, const std::string& bytes) {
  std::vector<float> values(bytes.size() / size_of(type));
  if (type == DType::kF32) {
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }
  if (type == DType::kI32) {
    std::vector<int32_t> ids(values.size());
    std::memcpy(ids.data(), bytes.data(), bytes.size());
    return {ids.begin(), ids.end()};
  }
  if (is_fp8(type)) {  // Both types are fp16's leading bits, E4M3 with one bit less of exponent.
    std::ranges::transform(bytes, values.begin(), [&](uint8_t code) {
      if (type == DType::kE5M2) return from_f16(code << 8);
      return 256 * from_f16((code & 0x80) << 8 | (code & 0x7F) << 7);
    });
    return values;
  }
  std::vector<uint16_t> halves(values.size());
  std::memcpy(halves.data(), bytes.data(), bytes.size());
  std::ranges::transform(halves, values.begin(), type == DType::kBF16 ? from_bf16 : from_f16);
  return values;
}

}  // namespace

void cross_check(Backend& device, DType type, const std::function<void(Backend&)>& work) {
  std::deque<std::string> expected;
  const auto cpu = make_cpu_backend({});
  Tapped recording(*cpu,
                   [&](std::string_view, DType, std::string& bytes) { expected.push_back(bytes); });
  work(recording);

  // A few roundings of the run's type, as a fraction of a result's largest value.
  const float tolerance = type == DType::kBF16 ? 0x1p-5F : type == DType::kF16 ? 0x1p-8F : 0x1p-13F;
  Tapped comparing(device, [&](std::string_view operation, DType stored, std::string& bytes) {
    MEGALITH_CHECK(!expected.empty() && expected.front().size() == bytes.size());
    const std::vector<float> got = widened(stored, bytes), want = widened(stored, expected.front());
    float largest = 0;  // It stays 0 for integer results, which must be equal.
    for (const float value : want) {
      if (stored != DType::kI32 && std::isfinite(value))
        largest = std::max(largest, std::abs(value));
    }
    // An activation that is fused with a cast may round to the next FP8 value.
    const float step = stored == DType::kE5M2 ? 0.25F : stored == DType::kE4M3 ? 0.125F : 0;
    for (size_t i = 0; i < got.size(); ++i) {
      const float allowed = std::max(tolerance * largest, step * std::abs(want[i]));
      if (got[i] == want[i] || std::abs(got[i] - want[i]) <= allowed) continue;
      throw Error(
          Status::kRefused, cause::kGpuHardwareFault,
          fmt::format(
              "the start-up check failed: {} in {} gives {} at element {} where the CPU gives {}, "
              "on {}. Try another GPU: if that passes, this one is faulty; if not, please report "
              "this, and use --device cpu",
              operation, name_of(type), got[i], i, want[i], device.describe()));
    }
    std::ranges::copy(expected.front(), bytes.begin());
    expected.pop_front();
  });
  work(comparing);
}

}  // namespace megalith
