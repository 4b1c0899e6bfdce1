// NCCL's communicator, with a thread and a card for each rank.
#include "backend/communicator.h"

#include <atomic>
#include <future>
#include <thread>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/emulation/controls.h"
#include "backend/gpu_loader.h"
#include "support/helpers.h"

namespace megalith {
namespace {

using namespace collective;
using emulation::controls;
using enum DType;

struct Cards {
  std::string name;
  int count;
  std::unique_ptr<Backend> (*open)(const GpuOptions&) = cuda::make_backend;
};
void PrintTo(const Cards& gpus, std::ostream* out) { *out << gpus.name; }

// Small whole numbers, which every type holds and sums exactly.
float brought(int rank, int64_t i) { return float((5 * rank + 3 * i) % 17); }

class Peer {
 public:
  Peer(const Cards& gpus, Partition place)
      : place(place), backend(gpus.open({.ordinal = place.index})), queue(backend->make_queue()) {}

  Tensor own_values(DType type, Shape shape) {
    std::vector<float> values(shape.size());
    for (int64_t i = 0; i < shape.size(); ++i) values[i] = brought(place.index, i);
    const Tensor wide = take(kF32, shape), tensor = take(type, shape);
    queue->run(op::Copy{Tensor::on_host(values.data(), kF32, shape), wide});
    queue->wait();
    queue->run(op::Cast{wide, tensor});  // Left queued, so a collective must wait for it.
    return tensor;
  }

  void run(const Collective& collective) { queue->wait_for(link->submit(collective, *queue)); }

  void expect(ConstTensor tensor, const std::function<float(int64_t)>& value_at) {
    std::vector<float> got(tensor.size()), want(tensor.size());
    const Tensor wide = take(kF32, tensor.shape());
    queue->run(op::Cast{tensor, wide});
    queue->run(op::Copy{wide, Tensor::on_host(got.data(), kF32, tensor.shape())});
    queue->wait();
    for (int64_t i = 0; i < tensor.size(); ++i) want[i] = value_at(i);
    EXPECT_EQ(got, want) << "rank " << place.index << ", " << name_of(tensor.type());
  }

  float total(int64_t i) const {
    float sum = 0;
    for (int rank = 0; rank < place.count; ++rank) sum += brought(rank, i);
    return sum;
  }

  const Partition place;
  const std::unique_ptr<Backend> backend;
  std::vector<Buffer> buffers;
  const std::unique_ptr<Queue> queue;
  std::unique_ptr<Communicator> link;

 private:
  Tensor take(DType type, Shape shape) {
    buffers.push_back(backend->allocate(shape.size() * size_of(type), Memory::kDevice));
    return buffers.back().tensor().as(type, shape);
  }
};

void on_ranks(int count, const std::function<void(Partition)>& body) {
  std::vector<std::future<void>> ranks(count);
  for (int i = 0; i < count; ++i)
    ranks[i] = std::async(std::launch::async, body, Partition{i, count});
  for (std::future<void>& rank : ranks) rank.get();
}

void on_connected(const Cards& gpus, const std::function<void(Peer&)>& body) {
  const std::string id = gpus.open({})->new_communicator_id();
  on_ranks(gpus.count, [&](Partition place) {
    Peer peer(gpus, place);
    peer.link = peer.backend->connect(id, place);
    body(peer);
  });
}

std::vector<Cards> every_set_of_cards() {
  std::vector<Cards> all{{"emulated_gpu_1", 1}, {"emulated_gpu_2", 2}, {"emulated_gpu_3", 3}};
  // Real cards are shared out among processes, not threads; bench/gpu_check.py trains on two.
  if (gpu_count() > 0) all.push_back({"gpu_1", 1, open_gpu});
  return all;
}

class Nccl : public testing::TestWithParam<Cards> {};
INSTANTIATE_TEST_SUITE_P(Every, Nccl, testing::ValuesIn(every_set_of_cards()),
                         testing::PrintToStringParamName());

TEST_P(Nccl, SumsAndGathersInPlace) {
  on_connected(GetParam(), [](Peer& peer) {
    const Shape shape(5 * peer.place.count, 7);
    for (const DType type : {kF32, kBF16, kF16}) {
      const Tensor summed = peer.own_values(type, shape);
      peer.run(AllReduce{summed});
      peer.expect(summed, [&](int64_t i) { return peer.total(i); });

      const Tensor scattered = peer.own_values(type, shape);
      peer.run(ReduceScatter{scattered});
      peer.expect(scattered.part(peer.place),
                  [&](int64_t i) { return peer.total(35 * peer.place.index + i); });

      const Tensor gathered = peer.own_values(type, shape);
      peer.run(AllGather{gathered});
      peer.expect(gathered, [](int64_t i) { return brought(int(i / 35), i); });
    }
    const Tensor largest = peer.own_values(kF32, shape);
    peer.run(AllReduce{largest, /*maximum=*/true});
    peer.expect(largest, [&](int64_t i) {
      auto most = brought(0, i);
      for (int rank = 1; rank < peer.place.count; ++rank) most = std::max(most, brought(rank, i));
      return most;
    });
    EXPECT_EQ(peer.link->failure(), std::nullopt);
  });
}

TEST_P(Nccl, PassesRoundARingAndDownALine) {
  on_connected(GetParam(), [](Peer& peer) {
    const int rank = peer.place.index, ranks = peer.place.count;
    const int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    const Tensor out = peer.own_values(kBF16, 33), in = peer.own_values(kBF16, 33);
    peer.run(SendRecv{out, next, in, previous});
    peer.expect(in, [&](int64_t i) { return brought(previous, i); });

    if (rank > 0) peer.run(SendRecv{.in = out, .from = previous});
    if (rank < ranks - 1) peer.run(SendRecv{.out = out, .to = next});
    peer.expect(out, [](int64_t i) { return brought(0, i); });
  });
}

TEST_P(Nccl, SendsEachRankItsOwnPart) {
  on_connected(GetParam(), [](Peer& peer) {
    const int64_t size = int64_t{11} * peer.place.count;
    const Tensor out = peer.own_values(kBF16, size), in = peer.own_values(kBF16, size);
    peer.run(AllToAll{out, in});
    peer.expect(in,
                [&](int64_t i) { return brought(int(i / 11), peer.place.first(size) + i % 11); });
  });
}

TEST_P(Nccl, TwoCommunicatorsOverlapWhileAnotherThreadWatches) {
  const std::string id = GetParam().open({})->new_communicator_id();
  on_connected(GetParam(), [&](Peer& peer) {
    const std::unique_ptr<Communicator> second = peer.backend->connect(id, peer.place);
    const std::jthread watcher([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::yield())
        ASSERT_EQ(peer.link->failure(), std::nullopt);
    });
    for (int round = 0; round < 5; ++round) {
      const Tensor a = peer.own_values(kF32, 1000), b = peer.own_values(kF32, 9);
      const std::shared_ptr<Event> slow = peer.link->submit(AllReduce{a}, *peer.queue);
      peer.queue->wait_for(second->submit(AllReduce{b}, *peer.queue));
      peer.queue->wait_for(slow);
      for (const Tensor sum : {a, b}) peer.expect(sum, [&](int64_t i) { return peer.total(i); });
    }
  });
}

class EmulatedNccl : public testing::Test {
 protected:
  void SetUp() override { controls = {}; }
  void TearDown() override { controls = {}; }

  const Cards two{"", 2};
};

TEST_F(EmulatedNccl, ACollectiveFollowsItsQueueAndIsJoinedByItsEvent) {
  on_connected(two, [](Peer& peer) {
    const Tensor values = peer.own_values(kF32, 8);
    const int before = emulation::overlaps();
    peer.run(AllReduce{values});
    peer.queue->run(op::Fill{values});
    EXPECT_EQ(emulation::overlaps(), before);

    peer.link->submit(AllReduce{values}, *peer.queue);
    peer.own_values(kF32, 8);
    EXPECT_EQ(emulation::overlaps(), before + 1);
  });
  EXPECT_EQ(controls.nccl_clean_ends, 2);
  EXPECT_EQ(controls.nccl_aborts, 0);
  EXPECT_STREQ(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), "1");
}

TEST_F(EmulatedNccl, ConnectsThePeersThatAreGreetedAndNoOthers) {
  on_connected({"", 3}, [](Peer& peer) { peer.run(AllReduce{peer.own_values(kF32, 8)}); });
  EXPECT_EQ(controls.nccl_links, 0);
  on_connected({"", 3}, [](Peer& peer) {
    const bool middle = peer.place.index == 1;
    peer.link->connect_peers(middle ? std::vector{0, 2} : std::vector{1});
    const Tensor values = peer.own_values(kF32, 8);
    if (peer.place.index == 2) peer.run(SendRecv{.out = values, .to = 1});
    if (middle) peer.run(SendRecv{.in = values, .from = 2});
    peer.expect(values, [&](int64_t i) { return brought(middle ? 2 : peer.place.index, i); });
  });
  EXPECT_EQ(controls.nccl_links, 4);
}

TEST_F(EmulatedNccl, AThreadThatNeverChoseACardReachesTheRightOne) {
  on_connected(two, [](Peer& peer) {
    const auto elsewhere = [](auto work) { return std::async(std::launch::async, work).get(); };
    const Tensor values = elsewhere([&] { return peer.own_values(kF32, 8); });
    elsewhere([&] { peer.run(AllReduce{values}); });
    elsewhere([&] { peer.expect(values, [&](int64_t i) { return peer.total(i); }); });
    elsewhere([&] { peer.link->abort(); });
  });
  EXPECT_EQ(controls.nccl_aborts, 2);
}

TEST_F(EmulatedNccl, AnErrorInTheBackgroundIsKeptAndEndsLaterCalls) {
  on_connected({"", 1}, [](Peer& peer) {
    const Tensor values = peer.own_values(kF32, 8);
    controls.nccl_peer_is_gone = true;
    EXPECT_THAT(peer.link->failure().value_or(""), HasSubstr("a peer is gone"));
    controls.nccl_peer_is_gone = false;
    EXPECT_THAT(error_of([&] { peer.run(AllReduce{values}); }), HasSubstr("a peer is gone"));
  });
  EXPECT_EQ(controls.nccl_aborts, 1);
}

TEST_F(EmulatedNccl, ARankThatWaitsForAnAbsentPeerIsFreed) {
  for (const bool by_abort : {true, false}) {
    controls = {};
    on_connected(two, [&](Peer& peer) {
      if (peer.place.index == 1) return peer.link->abort();
      const Tensor values = peer.own_values(kF32, 8);
      auto error = std::async(std::launch::async,
                              [&] { return error_of([&] { peer.run(AllReduce{values}); }); });
      EXPECT_EQ(error.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
      if (by_abort) peer.link->abort();
      while (std::atomic_ref(controls.nccl_aborts) == 0) std::this_thread::yield();
      if (!by_abort) std::atomic_ref(controls.nccl_peer_is_gone) = true;
      EXPECT_THAT(error.get(), HasSubstr(by_abort ? "aborted" : "a peer is gone"));
    });
    EXPECT_EQ(controls.nccl_aborts, 2);
  }
}

TEST_F(EmulatedNccl, AnExceptionDoesNotWaitForThePeers) {
  EXPECT_EQ(error_of([&] { on_connected(two, [](Peer&) { fail("lost"); }); }), "lost");
  EXPECT_EQ(controls.nccl_aborts, 2);
}

TEST_F(EmulatedNccl, WhatCannotWorkIsNamed) {
  const std::unique_ptr<Backend> gpu = cuda::make_backend({});
  const std::string id = gpu->new_communicator_id();
  const auto join = [&](Partition place) { cuda::make_backend({})->connect(id, place); };
  EXPECT_THAT(error_of([&] { on_ranks(2, join); }),
              AllOf(HasSubstr("while connecting"), HasSubstr("two ranks are on one card")));

  on_connected({"", 1}, [](Peer& peer) {
    const SendRecv astray{.out = peer.own_values(kF32, 8), .to = 1};
    EXPECT_THAT(error_of([&] { peer.run(astray); }), HasSubstr("no such peer"));
  });

  controls.nccl_version = 22105;
  EXPECT_THAT(error_of([&] { gpu->new_communicator_id(); }), HasSubstr("NCCL 2.21.5"));
  controls.gpus = 2;
  EXPECT_THAT(error_of([] { cuda::make_backend({.ordinal = 2}); }),
              AllOf(HasSubstr("GPU 2"), HasSubstr("--nproc-per-node")));
  EXPECT_THAT(error_of([] { make_cpu_backend({})->new_communicator_id(); }),
              HasSubstr("--distributed-backend gloo"));
}

}  // namespace
}  // namespace megalith
