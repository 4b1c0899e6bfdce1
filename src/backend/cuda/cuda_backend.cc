#include "backend/cuda/cuda_backend.h"

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/experts/grouped.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/nccl_communicator.h"
#include "backend/gpu_models.h"
#include "base/strings.h"

namespace megalith::cuda {
namespace {

class CudaQueue final : public Queue {
 public:
  CudaQueue(int gpu, std::shared_ptr<AttentionRouter> router)
      : stream_(gpu),
        router_(std::move(router)),
        grouped_(open_grouped_gemms(router_->cudnn().gpu().sm)) {}
  ~CudaQueue() override { cudaSetDevice(stream_.gpu()); }  // For the libraries' handles.

  std::shared_ptr<Event> record() override { return stream_.record(); }
  void wait_for(const std::shared_ptr<Event>& event) override { stream_.wait_for(*event); }

  void prepare(std::span<const Op> job, int64_t spare_bytes) override {
    // For the kernels that the plans and the start-up check load.
    constexpr int64_t kForKernels = 512 << 20;
    use_gpu(stream_.gpu());
    router_->choose_for_job(job, spare_bytes - kGemmWorkspaceBytes - kForKernels);
    for (const Op& op : job) perform(op, /*preparing=*/true);
  }

 private:
  void submit(const Op& op) override { perform(op, /*preparing=*/false); }

  void perform(const Op& op, bool preparing) {
    use_gpu(stream_.gpu());
    stream_.preparing = preparing;
    std::visit([this](const auto& o) { route(o); }, op);
  }
  void route(const op::MatMul& op) { multiply(op, *cublaslt_, stream_); }
  void route(const op::GroupedMatMul& op) { multiply(op, *grouped_, *cublaslt_, stream_); }
  void route(const op::Attention& op) { attend(op); }
  void route(const op::AttentionBackward& op) { attend(op); }
  void route(const op::CachedAttention& op) {
    const Route route = router_->route(op);
    Arena arena = memory_for(route);
    append_to_cache(op, stream_);
    route.form ? attend_paged(op, router_->cudnn(), arena, stream_) : attend_split(op, stream_);
  }
  void route(const auto& op) { execute(op, stream_); }

  void attend(const auto& op) {
    const Route route = router_->route(op);
    Arena arena = memory_for(route);
    if (!route.form) return attend_in_tiles(op, *cublaslt_, arena, stream_);
    attend_fused({op}, route, router_->cudnn(), arena, stream_);
  }
  Arena memory_for(const Route& route) {
    return Arena({reinterpret_cast<uintptr_t>(stream_.attention_scratch(route.bytes)), DType::kU8,
                  route.bytes, Memory::kDevice});
  }

  Stream stream_;
  std::unique_ptr<GemmLibrary> cublaslt_ = open_cublaslt();
  std::shared_ptr<AttentionRouter> router_;
  std::unique_ptr<GroupedGemmLibrary> grouped_;
};

std::string dotted(int cuda_version) {
  return fmt::format("{}.{}", cuda_version / 1000, cuda_version % 1000 / 10);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const GpuOptions& options) : options_(options) {
    check(cudaDriverGetVersion(&driver_), "asking for the driver's version");
    if (driver_ / 1000 < CUDART_VERSION / 1000) {
      throw Error(
          Status::kRefused, cause::kDriverTooOld,
          fmt::format("its driver is for CUDA {}, and this build needs {}; update the driver",
                      dotted(driver_), CUDART_VERSION / 1000));
    }
    int gpus = 0;
    check(cudaGetDeviceCount(&gpus), "counting the GPUs");
    if (options.ordinal >= gpus) {
      refuse(
          "this rank is to use GPU {} (from 0), and sees {}; lower --nproc-per-node, or widen "
          "CUDA_VISIBLE_DEVICES",
          options.ordinal, gpus);
    }
    use_gpu(options.ordinal);
    check(cudaGetDeviceProperties(&gpu_, options.ordinal), "asking what the GPU is");
    if (const cudaError_t status = probe_kernels(); status != cudaSuccess) {
      refuse(
          "this build has no code that the {0} (sm_{1}{2}) can run ({3}); it takes sm_80 or later, "
          "and a build with MEGALITH_CUDA_ARCHITECTURES={1}{2}",
          gpu_.name, gpu_.major, gpu_.minor, cudaGetErrorString(status));
    }
    router_ = std::make_shared<AttentionRouter>(options, open_cudnn(10 * gpu_.major + gpu_.minor));
  }

  std::string describe() const override {
    return fmt::format("{} (sm_{}{}, {}), driver for CUDA {}, {}", gpu_.name, gpu_.major,
                       gpu_.minor, human_bytes(int64_t(gpu_.totalGlobalMem)), dotted(driver_),
                       library_versions());
  }

  bool is_gpu() const override { return true; }
  std::string why_unrepeatable() const override { return router_->why_unrepeatable(); }

  void require_fp8(Scaling scaling) const override {
    const int sm = 10 * gpu_.major + gpu_.minor;
    if (sm < 89) {
      refuse(
          "the {} (sm_{}) has no FP8, which needs Ada, Hopper or later; leave --fp8-format out to "
          "train in bf16",
          gpu_.name, sm);
    }
    if (scaling == Scaling::kTensor || sm == 90) return;
    refuse(
        "cuBLASLt scales FP8 by blocks of 128 only on Hopper, and this is the {} (sm_{}); use "
        "--fp8-recipe tensorwise",
        gpu_.name, sm);
  }

  double peak_flops(DType type) const override {
    const std::string_view name = gpu_.name;
    for (const GpuModel& peak : kGpuModels) {
      if (name.find(peak.name) == name.npos || name.find("MIG") != name.npos) continue;
      return 1e12 * (type == DType::kF32 ? peak.singles : peak.halves);
    }
    return 0;
  }

  // The libraries load each kernel when it first runs, and that takes memory too.
  int64_t free_bytes() const override {
    constexpr int64_t kReserve = 256 << 20;
    use_gpu(options_.ordinal);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return std::max<int64_t>(0, int64_t(free) - kReserve);
  }

  Buffer allocate(int64_t bytes, Memory memory) override {
    use_gpu(options_.ordinal);
    const auto free = [gpu = options_.ordinal, memory](void* data) {
      cudaSetDevice(gpu);
      memory == Memory::kDevice ? cudaFree(data) : cudaFreeHost(data);
    };
    if (memory == Memory::kDevice) return {allocate_on_device(bytes), bytes, memory, free};
    void* pinned = nullptr;
    check(cudaHostAlloc(&pinned, std::max<int64_t>(bytes, 1), cudaHostAllocDefault),
          "pinning host memory");
    return {pinned, bytes, memory, free};
  }

  std::unique_ptr<Queue> make_queue() override {
    return std::make_unique<CudaQueue>(options_.ordinal, router_);
  }

  std::string new_communicator_id() override {
    use_gpu(options_.ordinal);
    return new_nccl_id();
  }
  std::unique_ptr<Communicator> connect(const std::string& id, Partition group_rank) override {
    return connect_nccl(id, group_rank, options_.ordinal);
  }

 private:
  GpuOptions options_;
  int driver_ = 0;
  cudaDeviceProp gpu_{};
  std::shared_ptr<AttentionRouter> router_;  // One for all queues, so that they choose alike.
};

}  // namespace

std::unique_ptr<Backend> make_backend(const GpuOptions& options) {
  return std::make_unique<CudaBackend>(options);
}

}  // namespace megalith::cuda
