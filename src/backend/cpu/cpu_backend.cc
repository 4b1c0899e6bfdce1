#include "backend/cpu/cpu_backend.h"

#include <cstdlib>
#include <mutex>

#include "backend/cpu/amx.h"
#include "backend/cpu/kernels.h"
#include "base/environment.h"
#include "base/strings.h"

// After kernels.h, which chooses the targets.
#include <hwy/targets.h>

namespace megalith {
namespace {

// Asked once: afterwards Highway answers with whatever use_instruction_set() chose.
const std::vector<int64_t>& targets() {
  static const std::vector<int64_t> supported = hwy::SupportedAndGeneratedTargets();
  return supported;
}

// To Highway, this is AVX-512.
constexpr std::string_view kAmx = "AMX";

std::string& chosen_set() {
  static std::string name = instruction_sets().front();
  return name;
}

class CpuQueue final : public ImmediateQueue {
 public:
  explicit CpuQueue(int threads) : team_(threads) {}

 private:
  void submit(const Op& op) override {
    std::visit([this](const auto& o) { route(o); }, op);
  }
  void route(const op::MatMul& op) {
    if (op.a.type() == DType::kBF16 && !cpu::has_few_rows(op) && chosen_set() == kAmx) {
      cpu::multiply_on_amx(op, team_);
    } else {
      cpu::execute(op, team_);
    }
    if (op.activation) route(*op.activation);
    if (op.activation_backward) route(*op.activation_backward);
    if (op.bias_gradient) route(*op.bias_gradient);
  }
  void route(const auto& op) { cpu::execute(op, team_); }

  cpu::Team team_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(ThreadCount threads) : threads_(std::move(threads)) {}

  std::string describe() const override {
    return fmt::format("CPU, {}, {} ({})", chosen_set(), count_of(threads_.count, "thread"),
                       threads_.source);
  }

  int64_t free_bytes() const override { return available_memory(); }
  bool shares_host_memory() const override { return true; }
  bool has_fast_bf16() const override { return chosen_set() == kAmx; }

  Buffer allocate(int64_t bytes, Memory memory) override {
    return {cpu::allocate_pages(bytes), bytes, memory, std::free};
  }

  std::unique_ptr<Queue> make_queue() override {
    return std::make_unique<CpuQueue>(threads_.count);
  }

 private:
  ThreadCount threads_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const ThreadCount& threads) {
  static std::once_flag once;
  std::call_once(once, [] {
    if (const auto name = text_variable(current_environment(), "MEGALITH_INSTRUCTIONS"))
      use_instruction_set(*name);
  });
  return std::make_unique<CpuBackend>(threads);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  if (cpu::has_amx()) names.emplace_back(kAmx);
  for (const int64_t target : targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_instruction_set(const std::string& name) {
  const std::vector<std::string> names = instruction_sets();
  if (std::ranges::count(names, name) == 0) {
    refuse("MEGALITH_INSTRUCTIONS is {}; on this processor, set it to one of {}, or unset it", name,
           join(names, ", "));
  }
  const auto is_named = [&](int64_t target) {
    return name == kAmx || name == hwy::TargetName(target);
  };
  hwy::SetSupportedTargetsForTest(*std::ranges::find_if(targets(), is_named));
  chosen_set() = name;
}

}  // namespace megalith
