// Collectives over host memory, built from sends and receives. The order of every sum depends only
// on the sizes, so results are bitwise reproducible.
#pragma once

#include "backend/backend.h"
#include "comm/transport/gloo_connections.h"

namespace megalith {

// "the all-reduce of 1.5 MiB in fp32 (data group)"
std::string describe(const Collective& collective, const Membership& membership);

// Checks the shapes, types and peers.
void check_contract(const Collective& collective, Partition place);

// Runs one group's collectives, by a ring or by recursive doubling.
class HostCollectives {
 public:
  // Returns when the group's members are connected.
  explicit HostCollectives(Connections& links);

  // Returns when this rank's part is complete. Only send/recv calls to connected peers may run
  // concurrently.
  void run(const Collective& collective);

 private:
  void run_one(const collective::AllReduce& c);
  void run_one(const collective::ReduceScatter& c);
  void run_one(const collective::AllGather& c);
  void run_one(const collective::SendRecv& c);
  void run_one(const collective::AllToAll& c);

  void reduce_by_doubling(Tensor values, uint64_t tag, bool maximum);
  template <typename Parts>
  void reduce_round_ring(const Parts& part, uint64_t tag);
  template <typename Parts>
  void gather_round_ring(const Parts& part, uint64_t tag);

  int behind(int places) const { return (rank_ + size_ - places) % size_; }
  Tensor inbox_for(ConstTensor like) const;
  void add(ConstTensor a, ConstTensor b, Tensor sum);

  Connections& links_;
  int rank_, size_;
  std::unique_ptr<Backend> cpu_;  // For its vector kernels.
  std::unique_ptr<Queue> adder_;
  Buffer inbox_;
};

}  // namespace megalith
