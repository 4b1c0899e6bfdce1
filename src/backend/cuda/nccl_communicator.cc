// Collectives by NCCL in its non-blocking mode, the one in which a rank that waits for a dead peer
// can be stopped. Any call may then answer "in progress". Until a poll says otherwise its kernel is
// not on the stream, so nothing may be recorded behind it, and no other call may be made.
#include "backend/cuda/nccl_communicator.h"

#include <chrono>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "backend/cuda/nccl_library.h"
#include "backend/cuda/stream.h"
#include "base/log.h"

namespace megalith::cuda {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kOldestNccl = 22600;  // The first that can order launches across communicators.

std::string dotted_nccl(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

NcclLibrary start_nccl() {
  // Two communicators' kernels deadlock if one GPU starts them in one order and its peer in the
  // other. With this they start in the order of the calls, on which the ranks agree.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  // Buffers are taken on connecting, and not in the first step, when the memory may be gone.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);

  const NcclLibrary library = open_nccl();
  int version = 0;
  if (library.get_version(&version) != ncclSuccess || version < kOldestNccl) {
    refuse("libnccl.so.2 is NCCL {} and we need {}; put a newer one first on LD_LIBRARY_PATH",
           dotted_nccl(version), dotted_nccl(kOldestNccl));
  }
  static std::once_flag announced;
  std::call_once(announced, [&] { info("collectives: NCCL {}", dotted_nccl(version)); });
  return library;
}

std::string explain(const NcclLibrary& nccl, ncclResult_t status, std::string_view doing) {
  const std::string_view detail = nccl.get_last_error(nullptr);
  return fmt::format("NCCL failed while {}: {}{}{}; NCCL_DEBUG=INFO says more", doing,
                     nccl.get_error_string(status), detail.empty() ? "" : ": ", detail);
}

ncclDataType_t summed_type(DType type) {
  MEGALITH_CHECK(is_float(type));
  return type == DType::kF32 ? ncclFloat32 : type == DType::kBF16 ? ncclBfloat16 : ncclFloat16;
}

bool is_error(ncclResult_t status) { return status != ncclSuccess && status != ncclInProgress; }

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Partition group_rank, int gpu)
      : group_rank_(group_rank), stream_(gpu, Priority::kHigh) {}

  // A clean end needs the peers. While an exception unwinds, they may never come.
  ~NcclCommunicator() override {
    if (std::uncaught_exceptions() == 0 && !failure_) {
      try {
        call(
            "closing", [&] { return nccl_.finalize(handle_); }, Clock::now() + 60s);
        nccl_.destroy(std::exchange(handle_, nullptr));
      } catch (const Error& error) {
        warn_of("stall", "{}", error.what());
      }
    }
    abort();
  }

  void connect(const ncclUniqueId& id) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    call("connecting", [&] {
      return nccl_.init_rank(&handle_, group_rank_.count, id, group_rank_.index, &config);
    });
  }

  // A first transfer, however small, connects every channel to that peer, and holds up its group
  // until the peer calls too. So one byte goes each way, all in one group.
  void connect_peers(std::span<const int> peers) override {
    if (peers.empty()) return;
    use_gpu(stream_.gpu());
    auto* const bytes = static_cast<char*>(stream_.scratch(group_rank_.count));
    call("connecting", [&] {
      nccl_.group_start();
      for (const int peer : peers) {
        nccl_.send(bytes + group_rank_.index, 1, ncclUint8, peer, handle_, stream_.handle());
        nccl_.receive(bytes + peer, 1, ncclUint8, peer, handle_, stream_.handle());
      }
      return nccl_.group_end();
    });
  }

  std::shared_ptr<Event> submit(const Collective& collective, Queue& queue) override {
    stream_.wait_for(*queue.record());
    std::visit([this](const auto& c) { start(c); }, collective);
    return stream_.record();
  }

  std::optional<std::string> failure() override {
    // The watching thread must not be stuck behind a call that a dead peer has blocked.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return std::nullopt;
    // A poll would complete the call in progress, which only the thread that made the call may do.
    if (!failure_ && !calling_) note(poll(), "communicating");
    return failure_;
  }

  void abort() override {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = "NCCL's communicator was aborted";
    if (!handle_) return;
    cudaSetDevice(stream_.gpu());  // Unchecked, since the GPU may have failed.
    nccl_.abort(std::exchange(handle_, nullptr));
  }

 private:
  void start(const collective::AllReduce& c) {
    void* const data = on_device(c.values);
    call("starting an all-reduce", [&] {
      return nccl_.all_reduce(data, data, c.values.size(), summed_type(c.values.type()),
                              c.maximum ? ncclMax : ncclSum, handle_, stream_.handle());
    });
  }

  void start(const collective::ReduceScatter& c) {
    const Tensor mine = own_part(c.whole);
    call("starting a reduce-scatter", [&] {
      return nccl_.reduce_scatter(on_device(c.whole), on_device(mine), mine.size(),
                                  summed_type(mine.type()), ncclSum, handle_, stream_.handle());
    });
  }

  void start(const collective::AllGather& c) {
    const Tensor mine = own_part(c.whole);
    call("starting an all-gather", [&] {
      return nccl_.all_gather(on_device(mine), on_device(c.whole), mine.bytes(), ncclUint8, handle_,
                              stream_.handle());
    });
  }

  // As one group, or a ring of ranks would all wait in their sends. The group's end reports the
  // errors of the calls inside it.
  void start(const collective::SendRecv& c) {
    const void* const out = c.out ? on_device(c.out) : nullptr;
    void* const in = c.in ? on_device(c.in) : nullptr;
    call("starting a send and a receive", [&] {
      nccl_.group_start();
      if (c.out) nccl_.send(out, c.out.bytes(), ncclUint8, c.to, handle_, stream_.handle());
      if (c.in) nccl_.receive(in, c.in.bytes(), ncclUint8, c.from, handle_, stream_.handle());
      return nccl_.group_end();
    });
  }

  void start(const collective::AllToAll& c) {
    const int64_t bytes = own_part(c.in).bytes();
    call("starting an all-to-all", [&] {
      nccl_.group_start();
      for (Partition peer{0, group_rank_.count}; peer.index < peer.count; ++peer.index) {
        nccl_.send(on_device(c.out.part(peer)), bytes, ncclUint8, peer.index, handle_,
                   stream_.handle());
        nccl_.receive(on_device(c.in.part(peer)), bytes, ncclUint8, peer.index, handle_,
                      stream_.handle());
      }
      return nccl_.group_end();
    });
  }

  Tensor own_part(Tensor whole) const {
    MEGALITH_CHECK(whole.rows() % group_rank_.count == 0);
    return whole.part(group_rank_);
  }

  static void* on_device(ConstTensor tensor) {
    MEGALITH_CHECK(tensor.memory() == Memory::kDevice);
    return reinterpret_cast<void*>(tensor.address());
  }

  // Makes one call and polls until it completes. Between polls, another thread may abort.
  template <typename Call>
  void call(std::string_view doing, const Call& begin,
            Clock::time_point deadline = Clock::time_point::max()) {
    std::unique_lock lock(mutex_);
    if (failure_) fail("{}", *failure_);
    use_gpu(stream_.gpu());
    ncclResult_t status = begin();
    calling_ = true;
    for (const Clock::time_point began = Clock::now(); status == ncclInProgress && !failure_;) {
      lock.unlock();
      // A launch takes microseconds, and anything longer is waiting for a peer.
      const Clock::time_point now = Clock::now();
      now < began + 2ms ? std::this_thread::yield() : std::this_thread::sleep_for(200us);
      lock.lock();
      if (!failure_ && now > deadline)
        failure_ = fmt::format("NCCL's peers did not answer while {}", doing);
      if (!failure_) status = poll();
    }
    calling_ = false;
    note(status, doing);
    if (failure_) fail("{}", *failure_);
  }

  ncclResult_t poll() {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = nccl_.get_async_error(handle_, &state);
    return status == ncclSuccess ? state : status;
  }

  void note(ncclResult_t status, std::string_view doing) {
    if (!failure_ && is_error(status)) failure_ = explain(nccl_, status, doing);
  }

  const NcclLibrary nccl_ = start_nccl();
  const Partition group_rank_;
  Stream stream_;

  // Guards the members below. NCCL allows one thread at a time in a communicator.
  std::mutex mutex_;
  ncclComm_t handle_ = nullptr;
  bool calling_ = false;
  std::optional<std::string> failure_;  // The first. It is set before the handle is aborted.
};

}  // namespace

std::string new_nccl_id() {
  const NcclLibrary nccl = start_nccl();
  ncclUniqueId id{};
  if (const ncclResult_t status = nccl.get_unique_id(&id); status != ncclSuccess)
    fail("{}", explain(nccl, status, "opening a port for the other ranks"));
  return {id.internal, sizeof id.internal};
}

std::unique_ptr<Communicator> connect_nccl(const std::string& id, Partition group_rank, int gpu) {
  ncclUniqueId unique{};
  MEGALITH_CHECK(id.size() == sizeof unique.internal);
  std::memcpy(unique.internal, id.data(), id.size());
  auto communicator = std::make_unique<NcclCommunicator>(group_rank, gpu);
  communicator->connect(unique);  // Apart, so that the destructor aborts a failed start.
  return communicator;
}

}  // namespace megalith::cuda
