// In place of NCCL in its non-blocking mode. Every call answers "in progress", and its work reaches
// the stream only in a later poll, once the peers have called too. Misuse is an error, as it is in
// the real library, and so is what would there be a race or a deadlock.
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backend/cuda/nccl_library.h"
#include "base/error.h"
#include "controls.h"
#include "tensor/dtype.h"

namespace emulation {

using Link = std::pair<int, int>;  // From and to.

// What the ranks of a communicator share.
struct Clique {
  std::set<int> cards;
  int joined = 0, finalized = 0;
  std::map<int64_t, std::map<int, std::string>> inputs;  // By collective, then rank.
  std::map<Link, std::deque<std::string>> mail;
  std::map<Link, int64_t> sends, receives;  // How many have been started.
};

// True once it is over.
using Step = std::function<bool()>;

}  // namespace emulation

struct EmulatedCommunicator {
  std::shared_ptr<emulation::Clique> clique;
  int rank, ranks, gpu;
  int64_t collectives = 0;
  bool finalized = false;

  // The call in progress.
  std::vector<emulation::Step> steps;
  cudaStream_t stream = nullptr;
  std::thread::id caller;
  int polls = 0;
};

namespace emulation {
namespace {

std::mutex nccl_mutex;
std::map<std::string, std::weak_ptr<Clique>> cliques;  // By id.
int64_t ids_made = 0;

struct OpenGroup {
  bool open = false;
  ncclResult_t status = ncclSuccess;
};
thread_local OpenGroup group;
thread_local const char* last_error = "";

ncclResult_t misuse(const char* what, ncclResult_t status = ncclInvalidUsage) {
  last_error = what;
  return group.status = status;
}

ncclResult_t begin(ncclComm_t comm, cudaStream_t stream, Step step) {
  if (!group.open && !comm->steps.empty()) return misuse("the last call is still in progress");
  if (comm->finalized) return misuse("the communicator is finalized");
  if (comm->gpu != current_card) return misuse("another card is current");
  comm->steps.push_back(std::move(step));
  comm->stream = stream;
  comm->caller = std::this_thread::get_id();
  comm->polls = 0;
  if (group.open) return ncclSuccess;
  return ncclInProgress;
}

size_t size_of(ncclDataType_t type) { return type == ncclUint8 ? 1 : type == ncclFloat32 ? 4 : 2; }

using Inputs = std::map<int, std::string>;

// Brings this rank's input, and calls `finish` once all have.
ncclResult_t collect(ncclComm_t comm, cudaStream_t stream, const void* from, size_t bytes,
                     const std::function<void(const Inputs&)>& finish) {
  const std::lock_guard lock(nccl_mutex);
  Inputs& inputs = comm->clique->inputs[comm->collectives++];
  inputs[comm->rank].assign(static_cast<const char*>(from), bytes);
  if (inputs.begin()->second.size() != bytes || inputs.rbegin()->second.size() != bytes)
    return misuse("the ranks' sizes differ");
  return begin(comm, stream, [comm, &inputs, finish] {
    if (std::ssize(inputs) < comm->ranks) return false;
    finish(inputs);
    return true;
  });
}

// to[i] = the sum, or the maximum, over the ranks of input[first + i]
void reduce(const Inputs& inputs, ncclDataType_t type, ncclRedOp_t op, size_t first, size_t count,
            void* to) {
  using namespace megalith;
  const auto widen = type == ncclBfloat16 ? from_bf16 : from_f16;
  const auto narrow = type == ncclBfloat16 ? to_bf16 : to_f16;
  for (size_t i = 0; i < count; ++i) {
    float sum = op == ncclMax ? -std::numeric_limits<float>::infinity() : 0;
    for (const auto& [rank, input] : inputs) {
      const void* const data = input.data();
      const float value = type == ncclFloat32
                              ? static_cast<const float*>(data)[first + i]
                              : widen(static_cast<const uint16_t*>(data)[first + i]);
      sum = op == ncclMax ? std::max(sum, value) : sum + value;
    }
    if (type == ncclFloat32) {
      static_cast<float*>(to)[i] = sum;
    } else {
      static_cast<uint16_t*>(to)[i] = narrow(sum);
    }
  }
}

// Buffers may be apart, or in place, with the part at its rank's offset in the whole.
bool overlaps_wrongly(ncclComm_t comm, const void* whole, const void* part, size_t part_bytes) {
  const size_t offset = reinterpret_cast<uintptr_t>(part) - reinterpret_cast<uintptr_t>(whole);
  return offset < comm->ranks * part_bytes && offset != comm->rank * part_bytes;
}

ncclResult_t release(ncclComm_t comm, int& tally) {
  const std::lock_guard lock(nccl_mutex);
  ++std::atomic_ref(tally);
  delete comm;
  return ncclSuccess;
}

}  // namespace
}  // namespace emulation

using namespace emulation;

ncclResult_t ncclGetVersion(int* version) {
  *version = controls.nccl_version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "a peer is gone" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t) { return std::exchange(last_error, ""); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::lock_guard lock(nccl_mutex);
  *id = {};
  ++ids_made;
  std::memcpy(id->internal + 100, &ids_made, sizeof ids_made);  // Behind zeros: it is not text.
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const std::lock_guard lock(nccl_mutex);
  if (config->blocking) return misuse("only the non-blocking mode is emulated");
  std::weak_ptr<Clique>& known = cliques[{id.internal, sizeof id.internal}];
  const auto clique = known.expired() ? std::make_shared<Clique>() : known.lock();
  known = clique;
  ++clique->joined;
  clique->cards.insert(current_card);
  *made = new EmulatedCommunicator{clique, rank, ranks, current_card};
  return begin(*made, nullptr, [clique, ranks] { return clique->joined == ranks; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::lock_guard lock(nccl_mutex);
  if (!comm->steps.empty() && comm->caller != std::this_thread::get_id())
    return misuse("another thread's call is in progress");
  if (comm->clique->joined > std::ssize(comm->clique->cards)) {
    *state = misuse("two ranks are on one card");
  } else if (std::atomic_ref(controls.nccl_peer_is_gone)) {
    *state = ncclRemoteError;
  } else {
    if (++comm->polls > 1) std::erase_if(comm->steps, [](const Step& step) { return step(); });
    *state = comm->steps.empty() ? ncclSuccess : ncclInProgress;
    if (*state == ncclSuccess && comm->stream) note_work(std::exchange(comm->stream, nullptr));
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const std::lock_guard lock(nccl_mutex);
  ++comm->clique->finalized;
  return begin(comm, nullptr,
               [comm] { return comm->finalized = comm->clique->finalized == comm->ranks; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->finalized) return misuse("destroying would block");
  return release(comm, controls.nccl_clean_ends);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->gpu != current_card) return misuse("another card is current");
  return release(comm, controls.nccl_aborts);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collect(comm, stream, from, count * size_of(type),
                 [=](const Inputs& inputs) { reduce(inputs, type, op, 0, count, to); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (overlaps_wrongly(comm, from, to, count * size_of(type))) return misuse("not in place");
  return collect(
      comm, stream, from, comm->ranks * count * size_of(type),
      [=](const Inputs& inputs) { reduce(inputs, type, op, comm->rank * count, count, to); });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  if (overlaps_wrongly(comm, to, from, bytes)) return misuse("not in place");
  return collect(comm, stream, from, bytes, [=](const Inputs& inputs) {
    for (const auto& [rank, input] : inputs)
      input.copy(static_cast<char*>(to) + rank * bytes, bytes);
  });
}

// A send does not end before its receive has started.
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const std::lock_guard lock(nccl_mutex);
  if (peer < 0 || peer >= comm->ranks) return misuse("no such peer", ncclInvalidArgument);
  const Link link{comm->rank, peer};
  comm->clique->mail[link].emplace_back(static_cast<const char*>(from), count * size_of(type));
  const int64_t number = ++comm->clique->sends[link];
  if (number == 1) ++controls.nccl_links;
  return begin(comm, stream, [=] { return comm->clique->receives[link] >= number; });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const std::lock_guard lock(nccl_mutex);
  if (peer < 0 || peer >= comm->ranks) return misuse("no such peer", ncclInvalidArgument);
  const Link link{peer, comm->rank};
  ++comm->clique->receives[link];
  return begin(comm, stream, [=] {
    std::deque<std::string>& mail = comm->clique->mail[link];
    if (mail.empty()) return false;
    MEGALITH_CHECK(mail.front().size() == count * size_of(type));
    mail.front().copy(static_cast<char*>(to), mail.front().size());
    mail.pop_front();
    return true;
  });
}

ncclResult_t ncclGroupStart() {
  group = {.open = true};
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  group.open = false;
  return group.status == ncclSuccess ? ncclInProgress : group.status;
}

megalith::cuda::NcclLibrary megalith::cuda::open_nccl() {
  return {ncclGetVersion,
          ncclGetErrorString,
          ncclGetLastError,
          ncclGetUniqueId,
          ncclCommInitRankConfig,
          ncclCommGetAsyncError,
          ncclCommFinalize,
          ncclCommDestroy,
          ncclCommAbort,
          ncclAllReduce,
          ncclReduceScatter,
          ncclAllGather,
          ncclSend,
          ncclRecv,
          ncclGroupStart,
          ncclGroupEnd};
}
