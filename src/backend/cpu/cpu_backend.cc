#include "backend/cpu/cpu_backend.h"

#include <cstdlib>

#include "backend/cpu/kernels.h"

// After kernels.h, which chooses the targets.
#include <hwy/targets.h>

namespace megalith {
namespace {

// Asked once: afterwards Highway answers with whatever use_instruction_set() chose.
const std::vector<int64_t>& targets() {
  static const std::vector<int64_t> supported = hwy::SupportedAndGeneratedTargets();
  return supported;
}

class CpuQueue final : public ImmediateQueue {
 public:
  explicit CpuQueue(int threads) : team_(threads) {}

 private:
  void submit(const Op& op) override {
    std::visit([this](const auto& o) { cpu::execute(o, team_); }, op);
  }

  cpu::Team team_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(ThreadCount threads) : threads_(std::move(threads)) {}

  std::string describe() const override {
    return fmt::format("CPU, {}, {} thread{} ({})",
                       hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()), threads_.count,
                       threads_.count == 1 ? "" : "s", threads_.source);
  }

  int64_t free_bytes() const override { return available_memory(); }
  bool shares_host_memory() const override { return true; }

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
  return std::make_unique<CpuBackend>(threads);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const int64_t target : targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const int64_t target : targets()) {
    if (name == hwy::TargetName(target)) return hwy::SetSupportedTargetsForTest(target);
  }
  refuse("this processor has no {}", name);
}

}  // namespace megalith
