// Kernels that read 4-bit weights. A thread takes a group of 32, which is one 128-bit load.
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

constexpr int kGroupParts = FourBitRow::kGroup / 8;
constexpr int kRowsAtOnce = 8;

// Every thread of the block must call this. In shared memory, any 32 codes are looked up at once.
__device__ const float* shared_values(const FourBitMatrix& weight) {
  __shared__ float values[kFourBitValues];
  if (threadIdx.x < kFourBitValues) values[threadIdx.x] = weight.values()[threadIdx.x];
  __syncthreads();
  return values;
}

// Calls use(part, weights) for each eight weights of a group.
template <typename Use>
__device__ __forceinline__ void for_each_part(const FourBitMatrix& weight, const float* values,
                                              int64_t row, int64_t group, const Use& use) {
  const uint4 packed = reinterpret_cast<const uint4*>(weight.codes_of(row))[group];
  uint32_t words[4];
  memcpy(words, &packed, sizeof words);
  const int64_t first = group * FourBitRow::kGroup;
  const float scale = weight.scales_of(row).at(first);
  const auto part = [&](int index) {
    use(Part{first + 8 * index, 8}, eight([&](int i) {
          return values[words[index % 2 * 2 + i / 4] >> (i % 4 * 8 + index / 2 * 4) & 15] * scale;
        }));
  };
  static_assert(kGroupParts == 4);
  part(0), part(1), part(2), part(3);
}

template <typename Row>
__global__ void dequantize(const op::Dequantize op) {
  const float* values = shared_values(op.weight);
  const int64_t groups = op.out.columns() / FourBitRow::kGroup, row = global_thread() / groups;
  if (row >= op.out.rows()) return;
  for_each_part(op.weight, values, row, global_thread() % groups,
                [&](Part p, Vec8 weights) { Row(op.out, row).set(p, weights); });
}

// A warp for each row of the weight.
template <typename Row>
__global__ void four_bit_matmul(const op::FourBitMatMul op) {
  const float* values = shared_values(op.weight);
  const int64_t output = global_warp(), rows = op.a.rows();
  if (output >= op.c.columns()) return;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    Vec8 sums{};
    for (int64_t group = lane(); group < op.a.columns() / FourBitRow::kGroup; group += kWarp) {
      for_each_part(op.weight, values, output, group, [&](Part p, Vec8 weights) {
        sums = sums + eight([&](int i) {
                 return first + i < rows ? sum_of(Row(op.a, first + i)[p] * weights) : 0.0F;
               });
      });
    }
    sums = eight([&](int i) { return first + i < rows ? warp_sum(sums[i]) : 0.0F; });
    const float own = sum_of(eight([&](int i) { return i == lane() ? sums[i] : 0.0F; }));
    const int64_t row = first + lane();
    if (lane() >= kRowsAtOnce || row >= rows) continue;
    Row(op.c, row).set_at(output, own + (op.bias ? Row(op.bias).at(output) : 0) +
                                      (op.addend ? Row(op.addend, row).at(output) : 0));
  }
}

}  // namespace

void execute(const op::Dequantize& op, Stream& stream) {
  with_aligned_rows(op.out.type(), [&]<typename Row>() {
    launch(stream, dequantize<Row>, {ceil_div(op.out.size() / FourBitRow::kGroup, kBlock)}, op);
  });
}

void execute(const op::FourBitMatMul& op, Stream& stream) {
  with_aligned_rows(op.a.type(), [&]<typename Row>() {
    launch(stream, four_bit_matmul<Row>, grid_for_warps(op.c.columns()), op);
  });
}

}  // namespace megalith::cuda
