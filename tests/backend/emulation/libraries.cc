// In place of cuDNN: a strided attention that knows nothing of our tensors, and goes only by the
// layouts that the library would be given.
#include "backend/cuda/libraries.h"

#include <atomic>
#include <map>
#include <vector>

#include "controls.h"
#include "elements.h"

namespace megalith::cuda {
namespace {

using emulation::controls;
using emulation::is_aligned;
using emulation::read;
using emulation::write;

int64_t place(const StridedHeads& heads, int64_t sequence, int64_t head, int64_t token) {
  return sequence * heads.strides[0] + head * heads.strides[1] + token * heads.strides[2];
}

class StridedAttention final : public SdpaLibrary {
  using Sums = std::map<int64_t, double>;  // By element.

  std::optional<std::string> plan(const SdpaLayout& layout, SdpaPass pass) override {
    for (const StridedHeads& heads : {layout.queries, layout.keys, layout.out}) {
      MEGALITH_CHECK(heads.strides[3] == 1 && heads.sizes[3] % 8 == 0 && size_of(layout.type) == 2);
    }
    if (pass == SdpaPass::kForward) return std::nullopt;
    if (!controls.cudnn_has_backward || layout.queries.sizes[3] > 128) return "no backward engine";
    if (!controls.cudnn_is_repeatable && pass == SdpaPass::kRepeatableBackward)
      return "no such engine";
    return std::nullopt;
  }

  void run(const Sdpa& sdpa, SdpaPass pass, Stream& stream) override {
    if (stream.rehearsing) return;
    ++std::atomic_ref(controls.fused_attention_calls);
    for (const void* data :
         {sdpa.queries, sdpa.keys, sdpa.values, sdpa.out, sdpa.d_keys, sdpa.d_values}) {
      MEGALITH_CHECK(is_aligned(data, 16));
    }
    Sums d_keys, d_values;
    const auto [sequences, heads, length, size] = sdpa.layout.queries.sizes;
    for (int64_t i = 0; i < sequences * heads * length; ++i) {
      query(sdpa, pass, {i / length / heads, i / length % heads, i % length}, d_keys, d_values);
    }
    for (const auto& [index, sum] : d_keys) write(sdpa.d_keys, sdpa.layout.type, index, sum);
    for (const auto& [index, sum] : d_values) write(sdpa.d_values, sdpa.layout.type, index, sum);
  }

  static void query(const Sdpa& x, SdpaPass pass, std::array<int64_t, 3> where, Sums& d_keys,
                    Sums& d_values) {
    const SdpaLayout& l = x.layout;
    const int64_t b = where[0], h = where[1], t = where[2], size = l.queries.sizes[3];
    const int64_t q = place(l.queries, b, h, t), o = place(l.out, b, h, t),
                  stat = place(l.log_sums, b, h, t);
    const int64_t first = l.window > 0 ? std::max<int64_t>(0, t - l.window + 1) : 0;
    const auto key = [&](int64_t s) {
      return place(l.keys, b, h / (l.queries.sizes[1] / l.keys.sizes[1]), s);
    };
    const auto dot = [&](const void* u, int64_t i, const void* v, int64_t j) {
      double sum = 0;
      for (int64_t c = 0; c < size; ++c) sum += read(u, l.type, i + c) * read(v, l.type, j + c);
      return sum;
    };
    const auto odds = [&](int64_t s) {
      return std::exp(l.scale * dot(x.queries, q, x.keys, key(s)));
    };
    if (pass == SdpaPass::kForward) {
      double total = 0;
      for (int64_t s = first; s <= t; ++s) total += odds(s);
      write(x.log_sums, DType::kF32, stat, std::log(total));
    }

    const bool forward = pass == SdpaPass::kForward;
    const double mean = forward ? 0 : dot(x.d_out, o, x.out, o);
    std::vector<double> sums(size);
    for (int64_t s = first; s <= t; ++s) {
      const bool dropped =
          uniform(draw({uint32_t(x.seed), uint32_t(x.seed >> 32)}, s, stat, 0)[0]) < l.dropout;
      const double kept = dropped ? 0 : 1 / (1.0 - l.dropout),
                   p = odds(s) / std::exp(read(x.log_sums, DType::kF32, stat));
      const double d_score =
          forward ? 0 : l.scale * p * (kept * dot(x.d_out, o, x.values, key(s)) - mean);
      for (int64_t c = 0; c < size; ++c) {
        sums[c] += forward ? p * kept * read(x.values, l.type, key(s) + c)
                           : d_score * read(x.keys, l.type, key(s) + c);
        if (forward) continue;
        d_keys[key(s) + c] += d_score * read(x.queries, l.type, q + c);
        d_values[key(s) + c] += p * kept * read(x.d_out, l.type, o + c);
      }
    }
    for (int64_t c = 0; c < size; ++c)
      write(forward ? x.out : x.d_queries, l.type, (forward ? o : q) + c, sums[c]);
  }
};

}  // namespace

std::unique_ptr<SdpaLibrary> open_cudnn() { return std::make_unique<StridedAttention>(); }
std::string library_versions() { return "reference libraries"; }

}  // namespace megalith::cuda
