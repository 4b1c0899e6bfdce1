#include "backend/cuda/nccl_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace megalith::cuda {
namespace {

[[noreturn]] void refuse_library() {
  refuse(
      "several GPUs need NCCL, which does not load ({}); put libnccl.so.2 for CUDA 13 on "
      "LD_LIBRARY_PATH, or go through the host, slowly, with --distributed-backend gloo",
      dlerror());
}

}  // namespace

NcclLibrary open_nccl() {
  void* const library = dlopen("libnccl.so.2", RTLD_NOW);  // Never closed: it starts threads.
  if (!library) refuse_library();
  const auto find = [&](const char* name) {
    void* const address = dlsym(library, name);
    if (!address) refuse_library();
    return address;
  };
#define MEGALITH_FIND(function) reinterpret_cast<decltype(&(function))>(find(#function))
  return {.get_version = MEGALITH_FIND(ncclGetVersion),
          .get_error_string = MEGALITH_FIND(ncclGetErrorString),
          .get_last_error = MEGALITH_FIND(ncclGetLastError),
          .get_unique_id = MEGALITH_FIND(ncclGetUniqueId),
          .init_rank = MEGALITH_FIND(ncclCommInitRankConfig),
          .get_async_error = MEGALITH_FIND(ncclCommGetAsyncError),
          .finalize = MEGALITH_FIND(ncclCommFinalize),
          .destroy = MEGALITH_FIND(ncclCommDestroy),
          .abort = MEGALITH_FIND(ncclCommAbort),
          .all_reduce = MEGALITH_FIND(ncclAllReduce),
          .reduce_scatter = MEGALITH_FIND(ncclReduceScatter),
          .all_gather = MEGALITH_FIND(ncclAllGather),
          .send = MEGALITH_FIND(ncclSend),
          .receive = MEGALITH_FIND(ncclRecv),
          .group_start = MEGALITH_FIND(ncclGroupStart),
          .group_end = MEGALITH_FIND(ncclGroupEnd)};
#undef MEGALITH_FIND
}

}  // namespace megalith::cuda
