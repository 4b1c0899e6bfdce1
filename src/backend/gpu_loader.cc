#include "backend/gpu_loader.h"

#include <dlfcn.h>

#include <algorithm>
#include <csignal>

#include "base/file.h"
#include "base/strings.h"
#include "base/version.h"

namespace megalith {
namespace {

constexpr std::string_view kModuleName = "libmegalith_cuda.so";

// From cuda.h. The driver's interface never changes.
constexpr int kCudaSuccess = 0, kStubLibrary = 34, kNoDevice = 100, kSystemNotReady = 802;

template <typename Function>
Function* symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (!address) refuse("{}", dlerror());
  return reinterpret_cast<Function*>(address);
}

#ifdef MEGALITH_NVIDIA_LIBRARIES
constexpr std::string_view kNvidiaLibraries = MEGALITH_NVIDIA_LIBRARIES;
#else
constexpr std::string_view kNvidiaLibraries;
#endif

// Libraries are never closed: CUDA's cannot be unloaded safely.
void* driver() { return dlopen("libcuda.so.1", RTLD_NOW); }

// The driver starts threads. They inherit this mask, and so never take a signal meant for ours.
int start_driver() {
  auto* const start = symbol<int(unsigned)>(driver(), "cuInit");
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int status = start(0);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return status;
}

// Whether /dev/nvidia0 or the like exists, which means that the kernel's driver has a GPU for us.
bool has_device_files() {
  std::error_code unreadable;
  for (const fs::path& path : fs::directory_iterator("/dev", unreadable)) {
    const std::string name = path.filename();
    if (name.starts_with("nvidia") && std::isdigit(static_cast<unsigned char>(name[6])))
      return true;
  }
  return false;
}

// Beside the program, or in ../lib.
fs::path find_module() {
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  for (const fs::path& path : {folder / kModuleName, folder.parent_path() / "lib" / kModuleName}) {
    if (fs::exists(path)) return path;
  }
  refuse("there is no {} in {}; build again where nvcc (CUDA 13) and cuDNN 9 are installed",
         kModuleName, folder.string());
}

// pip's copies come first, then those on the library path, and last those of the build.
void open_nvidia_libraries() {
  for (const fs::path built_with : split(kNvidiaLibraries, ':')) {
    const std::string name = built_with.filename();
    const fs::path from_pip =
        nvidia_wheels() / (name.starts_with("libcudnn") ? "cudnn" : "cu13") / "lib" / name;
    const auto opens = [](const fs::path& path) {
      return dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr;
    };
    if (name.empty() ||
        std::ranges::any_of(std::array<fs::path, 3>{from_pip, name, built_with}, opens))
      continue;
    refuse(
        "{} does not load; install the wheel's [cuda] extra, or put cuBLAS 13, NVRTC 13 and cuDNN "
        "9 on LD_LIBRARY_PATH",
        name);
  }
}

std::unique_ptr<Backend> load(const GpuOptions& options) {
  if (!driver())
    refuse(
        "its driver's library does not load ({}); install the driver, or mount it into the "
        "container",
        dlerror());
  if (awaits_fabric_manager()) {
    throw Error(Status::kRefused, cause::kFabricManagerDown,
                "its NVSwitches are not set up (CUDA error 802, system not yet initialized); on "
                "the host, run `sudo systemctl restart nvidia-fabricmanager`");
  }
  if (const int status = start_driver(); status != kCudaSuccess) {
    const char* text = nullptr;
    symbol<int(int, const char**)>(driver(), "cuGetErrorString")(status, &text);
    refuse("its driver does not start ({}, error {}); see whether `nvidia-smi` works",
           text ? text : "no reason", status);
  }
  int driver_version = 0;
  symbol<int(int*)>(driver(), "cuDriverGetVersion")(&driver_version);
  if (driver_version < 13000) {
    throw Error(
        Status::kRefused, cause::kDriverTooOld,
        fmt::format("its driver is for CUDA {}.{} and we need 13; install driver 580 or later",
                    driver_version / 1000, driver_version % 1000 / 10));
  }

  const fs::path path = find_module();
  open_nvidia_libraries();
  void* module = dlopen(path.c_str(), RTLD_NOW);
  if (!module) {
    refuse("{} does not load ({}); put cuBLAS 13, NVRTC 13 and cuDNN 9 on LD_LIBRARY_PATH",
           path.string(), dlerror());
  }
  // The program and the module share C++ classes, so they must come from one build.
  const std::string commit = symbol<const char*()>(module, "megalith_cuda_commit")();
  if (!version().ends_with(commit + ")")) {
    refuse("{} is from commit {} and the program is {}; build both together", path.string(), commit,
           version());
  }
  return std::unique_ptr<Backend>(
      symbol<Backend*(const GpuOptions*)>(module, "megalith_cuda_open")(&options));
}

}  // namespace

fs::path nvidia_wheels() {
  std::error_code no_proc;
  return (fs::read_symlink("/proc/self/exe", no_proc) / "../../../nvidia").lexically_normal();
}

std::optional<std::string> gpu_absence() {
  const int status = driver() ? start_driver() : kStubLibrary;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (status == kNoDevice && visible)
    return fmt::format("CUDA_VISIBLE_DEVICES='{}' leaves no GPU", visible);
  if ((status != kNoDevice && status != kStubLibrary) || has_device_files()) return std::nullopt;
  return status == kNoDevice ? "the NVIDIA driver finds no GPU" : "there is no NVIDIA driver";
}

bool awaits_fabric_manager() { return driver() && start_driver() == kSystemNotReady; }

int gpu_count() {
  if (!driver() || start_driver() != kCudaSuccess) return 0;
  int count = 0;
  return symbol<int(int*)>(driver(), "cuDeviceGetCount")(&count) == kCudaSuccess ? count : 0;
}

std::unique_ptr<Backend> open_gpu(const GpuOptions& options) {
  try {
    return load(options);
  } catch (const Error& error) {
    throw Error(Status::kRefused, error.cause(),
                fmt::format("the GPU cannot be used: {}. To run without it, add --device cpu",
                            error.what()));
  }
}

void require_gpu() {
  if (const auto absence = gpu_absence()) refuse("--device cuda: {}; use --device cpu", *absence);
}

}  // namespace megalith
