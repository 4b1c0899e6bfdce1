#include "comm/transport/groups.h"
#include "comm/transport/host_collectives.h"
#include "comm/transport/worker_thread.h"

namespace megalith {
namespace {

using namespace collective;

class GlooGroup : public Group {
 public:
  GlooGroup(GlooConnections& links, Heartbeat& heartbeat)
      : Group(links.membership().place), links_(links), algorithms_(links), heartbeat_(heartbeat) {}

 protected:
  Heartbeat::Waiting announce(const Collective& collective) {
    return {heartbeat_, describe(collective, links_.membership()),
            links_.membership().is_background};
  }

  GlooConnections& links_;
  HostCollectives algorithms_;

 private:
  std::shared_ptr<Event> submit(const Collective& collective, Queue& queue) final {
    check_contract(collective, place());
    queue.wait();
    return begin(collective);
  }
  virtual std::shared_ptr<Event> begin(const Collective& collective) = 0;

  Heartbeat& heartbeat_;
};

class HostGroup final : public GlooGroup {
 public:
  using GlooGroup::GlooGroup;

 private:
  std::shared_ptr<Event> begin(const Collective& collective) override {
    const auto waiting = announce(collective);
    algorithms_.run(collective);
    return nullptr;
  }
};

class ThreadedGroup final : public GlooGroup {
 public:
  using GlooGroup::GlooGroup;

 private:
  struct End final : Event {
    explicit End(std::future<void> future) : future(std::move(future)) {}
    void wait() override { future.get(); }

    std::shared_future<void> future;
  };

  std::shared_ptr<Event> begin(const Collective& collective) override {
    return std::make_shared<End>(worker_.start([this, collective] {
      const auto waiting = announce(collective);
      algorithms_.run(collective);
    }));
  }

  WorkerThread worker_;
};

class StagedGroup final : public GlooGroup {
 public:
  StagedGroup(GlooConnections& links, Heartbeat& heartbeat, Backend& device)
      : GlooGroup(links, heartbeat),
        stage_(device.allocate(kStageBytes, Memory::kHost)),
        copier_(device.make_queue()) {}

 private:
  static constexpr int64_t kStageBytes = 4 << 20;

  std::shared_ptr<Event> begin(const Collective& collective) override {
    const auto waiting = announce(collective);
    std::visit([this](const auto& c) { run_through_host(c); }, collective);
    return nullptr;
  }

  void run_through_host(const AllReduce& c) {
    for_each_piece(c.values, 1, [&](Tensor host, const auto& piece) {
      copy(piece(0), host);
      algorithms_.run(AllReduce{host, c.maximum});
      copy(host, piece(0));
    });
  }

  void run_through_host(const ReduceScatter& c) {
    for_each_piece(c.whole, size(), [&](Tensor host, const auto& piece) {
      for (int r = 0; r < size(); ++r) copy(piece(r), host.part({r, size()}));
      algorithms_.run(ReduceScatter{host});
      copy(host.part(place()), piece(rank()));
    });
  }

  void run_through_host(const AllGather& c) {
    for_each_piece(c.whole, size(), [&](Tensor host, const auto& piece) {
      copy(piece(rank()), host.part(place()));
      algorithms_.run(AllGather{host});
      for (int r = 0; r < size(); ++r) copy(host.part({r, size()}), piece(r));
    });
  }

  void run_through_host(const AllToAll& c) {
    copy(c.out.part(place()), c.in.part(place()));
    for (int hop = 1; hop < size(); ++hop) {
      const int to = (rank() + hop) % size(), from = (rank() + size() - hop) % size();
      run_through_host(SendRecv{c.out.part({to, size()}), to, c.in.part({from, size()}), from});
    }
  }

  // The send and the receive advance independently. In lockstep, a late receiver would block the
  // rank that is sending to us, which may be the rank that it is waiting for.
  void run_through_host(const SendRecv& c) {
    links_.connect({c.out ? c.to : rank(), c.in ? c.from : rank()});
    const auto next_piece = [](auto tensor, int64_t done) {
      const int64_t count = std::min(kStageBytes / 2, tensor.bytes() - done);
      return tensor.as(DType::kU8, tensor.bytes()).slice(done, count);
    };
    const auto room = [&](int half, ConstTensor piece) {
      return stage_.tensor().part({half, 2}).slice(0, piece.size());
    };
    const auto launch = [&](WorkerThread& worker, const SendRecv& half) {
      return worker.start([this, half] { algorithms_.run(half); });
    };
    const auto lands = [](std::future<void>& flight) {
      constexpr std::chrono::microseconds kGlance{200};
      if (!flight.valid() || flight.wait_for(kGlance) != std::future_status::ready) return false;
      flight.get();
      return true;
    };

    std::future<void> sending, receiving;
    for (int64_t sent = 0, received = 0; sent < c.out.bytes() || received < c.in.bytes();) {
      const ConstTensor out = next_piece(c.out, sent);
      const Tensor in = next_piece(c.in, received);
      if (in.size() > 0 && !receiving.valid()) {
        receiving = launch(receiver_, {.in = room(1, in), .from = c.from});
      }
      if (out.size() > 0 && !sending.valid()) {
        copy(out, room(0, out));
        sending = launch(sender_, {.out = room(0, out), .to = c.to});
      }
      if (lands(sending)) sent += out.size();
      if (lands(receiving)) {
        copy(room(1, in), in);
        received += in.size();
      }
    }
  }

  // Splits each of the tensor's equal parts into chunks. `visit` gets a buffer for one chunk of
  // every part, and a function from a part's index to its chunk.
  template <typename Visit>
  void for_each_piece(Tensor tensor, int parts, const Visit& visit) {
    const DType type = tensor.type();
    const int64_t each = tensor.size() / parts, stride = kStageBytes / size_of(type) / parts;
    for (int64_t at = 0; at < each; at += stride) {
      const int64_t count = std::min(stride, each - at);
      visit(stage_.tensor().as(type, count * parts), [&](int part) {
        return tensor.as(type, tensor.size()).slice(part * each + at, count);
      });
    }
  }

  void copy(ConstTensor from, Tensor to) {
    copier_->run(op::Copy{from, to});
    copier_->wait();
  }

  Buffer stage_;
  std::unique_ptr<Queue> copier_;
  WorkerThread sender_, receiver_;
};

}  // namespace

std::unique_ptr<Group> make_host_group(GlooConnections& links, Heartbeat& heartbeat) {
  return std::make_unique<HostGroup>(links, heartbeat);
}

std::unique_ptr<Group> make_threaded_group(GlooConnections& links, Heartbeat& heartbeat) {
  return std::make_unique<ThreadedGroup>(links, heartbeat);
}

std::unique_ptr<Group> make_staged_group(GlooConnections& links, Heartbeat& heartbeat,
                                         Backend& device) {
  return std::make_unique<StagedGroup>(links, heartbeat, device);
}

}  // namespace megalith
