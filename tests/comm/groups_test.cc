#include <cstring>
#include <latch>
#include <numeric>

#include "support/helpers.h"
#include "support/ranks.h"
#include "support/strict_backend.h"

namespace megalith {
namespace {

using namespace collective;
using Floats = std::vector<float>;

// Small whole numbers, so that every order of summing gives the same in every type.
float whole_number(int rank, int64_t i) { return float((i * 7 + i / 1001 + rank * 3) % 13 - 6); }

template <typename Value>
Floats tabulate(int64_t size, const Value& value) {
  Floats values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = value(i);
  return values;
}

Floats numbers_of(int rank, int64_t size) {
  return tabulate(size, [&](int64_t i) { return whole_number(rank, i); });
}

Floats sum_over(int ranks, int64_t first, int64_t size) {
  return tabulate(size, [&](int64_t i) {
    float sum = 0;
    for (int rank = 0; rank < ranks; ++rank) sum += whole_number(rank, first + i);
    return sum;
  });
}

// One rank's device, with a group of all the ranks.
struct Rig {
  Rig(World& world, bool strict)
      : device(strict ? std::make_unique<StrictBackend>() : make_cpu_backend({})) {
    std::vector<int> everyone(world.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    group = world.make_group("test", everyone, *device);
  }

  Tensor allocate(DType type, int64_t size) {
    return buffers.emplace_back(device->allocate(size * 4, Memory::kDevice))
        .tensor()
        .as(type, size);
  }

  // Leaves the cast in the queue, where a collective must find it.
  Tensor put(Floats values, DType type = DType::kF32) {
    const int64_t size = std::ssize(values);
    const Tensor wide = allocate(DType::kF32, size), tensor = allocate(type, size);
    queue->run(op::Copy{Tensor::on_host(values.data(), DType::kF32, size), wide});
    queue->wait();
    queue->run(op::Cast{wide, tensor});
    return tensor;
  }

  Floats get(Tensor tensor) {
    Floats values(tensor.size());
    const Tensor wide = allocate(DType::kF32, tensor.size());
    queue->run(op::Cast{tensor, wide});
    queue->run(op::Copy{wide, Tensor::on_host(values.data(), DType::kF32, tensor.size())});
    queue->wait();
    return values;
  }

  std::unique_ptr<Backend> device;
  std::unique_ptr<Queue> queue = device->make_queue();
  std::vector<Buffer> buffers;
  std::unique_ptr<Group> group;
};

class Groups : public testing::TestWithParam<bool> {
 protected:
  static void on_ranks(int count, const std::function<void(Rig&, int)>& main) {
    run_ranks(count, [&](World& world) {
      Rig rig(world, GetParam());
      main(rig, world.rank());
    });
  }
};

INSTANTIATE_TEST_SUITE_P(On, Groups, testing::Bool(),
                         [](const auto& info) { return info.param ? "strict" : "cpu"; });

TEST_P(Groups, SumAndGatherLikePlainLoops) {
  for (const int ranks : {2, 3, 6}) {
    on_ranks(ranks, [&](Rig& rig, int rank) {
      for (const DType type : {DType::kF32, DType::kBF16, DType::kF16}) {
        for (const int64_t each : {1, 37, 17001}) {
          SCOPED_TRACE(fmt::format("{} ranks, {} of {}", ranks, each, name_of(type)));
          const Tensor values = rig.put(numbers_of(rank, each + 1), type);
          rig.group->run(AllReduce{values}, *rig.queue);
          EXPECT_TRUE(rig.get(values) == sum_over(ranks, 0, each + 1));

          const Tensor whole = rig.put(numbers_of(rank, each * ranks), type);
          rig.group->run(ReduceScatter{whole}, *rig.queue);
          EXPECT_TRUE(rig.get(whole.part({rank, ranks})) == sum_over(ranks, each * rank, each));
          rig.group->run(AllGather{whole}, *rig.queue);
          EXPECT_TRUE(rig.get(whole) == sum_over(ranks, 0, each * ranks));
        }
      }
    });
  }
}

TEST_P(Groups, FindTheMaximum) {
  on_ranks(3, [&](Rig& rig, int rank) {
    for (const int64_t size : {1, 300'001}) {
      Floats mine(size), want(size);
      for (int64_t i = 0; i < size; ++i) {
        mine[i] = float(i - (i + rank) % 3);
        want[i] = float(i);
      }
      const Tensor values = rig.put(mine);
      rig.group->run(AllReduce{values, /*maximum=*/true}, *rig.queue);
      EXPECT_TRUE(rig.get(values) == want);
    }
  });
}

TEST_P(Groups, WorkThroughTensorsLargerThanTheirBuffers) {
  constexpr int64_t kEach = 400'001;
  const Floats first = numbers_of(0, 3 * kEach), sum = sum_over(3, 0, 3 * kEach);
  on_ranks(3, [&](Rig& rig, int rank) {
    const Floats mine = numbers_of(rank, 3 * kEach);
    const Tensor values = rig.put(mine), whole = rig.put(mine), in = rig.put(mine);
    rig.group->run(SendRecv{values, (rank + 1) % 3, in, (rank + 2) % 3}, *rig.queue);
    EXPECT_EQ(rig.get(in) == first, rank == 1);
    rig.group->run(AllToAll{values, in}, *rig.queue);
    for (int from = 0; from < 3; ++from) {
      const Floats theirs = numbers_of(from, 3 * kEach);
      EXPECT_TRUE(std::ranges::equal(rig.get(in.part({from, 3})),
                                     std::span(theirs).subspan(rank * kEach, kEach)));
    }
    rig.group->run(AllReduce{values}, *rig.queue);
    rig.group->run(ReduceScatter{whole}, *rig.queue);
    rig.group->run(AllGather{whole}, *rig.queue);
    EXPECT_TRUE(rig.get(values) == sum);
    EXPECT_TRUE(rig.get(whole) == sum);
  });
}

TEST_P(Groups, GiveEveryRankAndEveryRunTheSameBits) {
  for (const int64_t size : {100, 50'000}) {
    std::vector<Floats> results(10);
    for (const int run : {0, 1}) {
      on_ranks(5, [&](Rig& rig, int rank) {
        const auto awkward = [&](int64_t i) {
          return i == 0 ? std::bit_cast<float>(0x7FC00001 + rank)
                        : 1 / float(i + rank * 77 - 200.5);
        };
        const Tensor values = rig.put(tabulate(size, awkward));
        rig.group->run(AllReduce{values}, *rig.queue);
        results[run * 5 + rank] = rig.get(values);
      });
    }
    for (const Floats& result : results) {
      EXPECT_EQ(std::memcmp(result.data(), results[0].data(), size * sizeof(float)), 0);
    }
  }
}

// Rank 1 sends to rank 2 and receives from rank 0, and rank 2 comes only when rank 0 is done.
TEST_P(Groups, ExchangeWaitsOnlyForTheRanksInIt) {
  constexpr int64_t kSize = 1'200'000;
  std::latch first_done(1);
  on_ranks(4, [&](Rig& rig, int rank) {
    if (rank == 3) return;
    const Tensor out = rig.put(Floats(kSize, float(rank))), in = rig.allocate(DType::kF32, kSize);
    if (rank == 2) first_done.wait();
    rig.group->run(
        SendRecv{rank < 2 ? out : Tensor(), rank + 1, rank > 0 ? in : Tensor(), rank - 1},
        *rig.queue);
    if (rank == 0) return first_done.count_down();
    EXPECT_TRUE(rig.get(in) == Floats(kSize, float(rank - 1)));
  });
}

TEST(CpuGroup, StartReturnsBeforeThePeerHasCome) {
  std::latch started(1);
  run_ranks(2, [&](World& world) {
    Rig rig(world, /*strict=*/false);
    const Tensor a = rig.put({1}), b = rig.put({10});
    if (world.rank() == 1) started.wait();
    AsyncWork first = rig.group->start(AllReduce{a}, *rig.queue);
    AsyncWork second = rig.group->start(AllReduce{b}, *rig.queue);
    if (world.rank() == 0) started.count_down();
    second.join(*rig.queue);
    first.join(*rig.queue);
    EXPECT_THAT(rig.get(a), ElementsAre(2));
    EXPECT_THAT(rig.get(b), ElementsAre(20));
  });
}

TEST(World, MakesGroupsOfSomeRanksInAnyOrder) {
  run_ranks(4, [](World& world) {
    const auto cpu = make_cpu_backend({});
    const int rank = world.rank();
    const auto row = world.make_group("row", {rank | 1, rank & 2}, *cpu);
    const auto column = world.make_group("column", {rank & 1, rank | 2}, *cpu);
    EXPECT_EQ(row->rank(), 1 - rank % 2);
    EXPECT_EQ(world.make_group("self", {rank}, *cpu)->size(), 1);
    float value = float(1 << rank);
    row->run(AllReduce{Tensor::on_host(&value, DType::kF32, 1)});
    EXPECT_EQ(value, rank < 2 ? 3 : 12);
    column->run(AllReduce{Tensor::on_host(&value, DType::kF32, 1)});
    EXPECT_EQ(value, 15);
  });
}

// Too many for a connection between every two.
TEST(World, VotesGathersAndExchangesAmongManyRanks) {
  constexpr int kRanks = 21;
  const auto text_of = [](int rank) { return std::string(rank * 3, char(rank % 3)); };
  run_ranks(kRanks, [&](World& world) {
    const int rank = world.rank();
    float vote = float(rank), heard = -1;
    const Tensor mine = Tensor::on_host(&vote, DType::kF32, 1);
    world.host().run(SendRecv{mine, (rank + 6) % kRanks, Tensor::on_host(&heard, DType::kF32, 1),
                              (rank + kRanks - 6) % kRanks});
    EXPECT_EQ(heard, (rank + kRanks - 6) % kRanks);
    world.host().run(AllReduce{mine});
    EXPECT_EQ(vote, 210);
    const std::vector<std::string> texts = world.gather(text_of(rank));
    for (int other = 0; other < kRanks; ++other) EXPECT_EQ(texts[other], text_of(other));
    EXPECT_EQ(world.gather(""), std::vector<std::string>(kRanks));
  });
}

}  // namespace
}  // namespace megalith
