#include "train/objective/dmc_rotation.h"

#include <complex>

#include "base/log.h"
#include "params/initializer.h"

namespace megalith {
namespace {

// A head's pair of channels is a complex number, whose imaginary part is the last channel.
using Pair = std::complex<float>;

int64_t paired_with_last(const AttentionSpec& attention) {
  const int64_t size = attention.heads.size;
  return attention.rotary && attention.rotary->channels == size ? size / 2 - 1 : size - 2;
}

// Adds the counted tokens' squared queries to the sums of this rank's key heads.
void add_squares(Queue& queue, const AttentionSpec& attention, ConstTensor qkv,
                 std::span<const float> counted, std::span<Pair> sums) {
  constexpr int64_t kPiece = 64;  // Tokens.
  const int64_t size = attention.heads.size, group = attention.heads.group();
  std::vector<char> bytes(kPiece * qkv.columns() * size_of(qkv.type()));
  for (int64_t first = 0; first < qkv.rows(); first += kPiece) {
    const ConstTensor piece = qkv.slice(first, std::min(kPiece, qkv.rows() - first));
    const Tensor copy = Tensor::on_host(bytes.data(), piece.type(), piece.shape());
    queue.run(op::Copy{piece, copy});
    queue.wait();
    const auto value = [&](int64_t at) {
      if (copy.type() == DType::kF32) return copy.host<float>()[at];
      return (copy.type() == DType::kBF16 ? from_bf16 : from_f16)(copy.host<uint16_t>()[at]);
    };
    for (int64_t token = 0; token < piece.rows(); ++token) {
      if (counted[first + token] == 0) continue;
      for (int64_t head = 0; head < std::ssize(sums) * group; ++head) {
        const int64_t at = token * qkv.columns() + head * size;
        const Pair query(value(at + paired_with_last(attention)), value(at + size - 1));
        sums[head / group] += query * query;
      }
    }
  }
}

// [layers, key heads]. Half of a sum's argument is the angle of its queries' principal axis.
std::vector<Pair> sum_squared_queries(const Job& job, const Model& model, StepRunner& runner) {
  constexpr int64_t kEnoughTokens = 8192;
  const ModelSpec& spec = model.spec();
  const int64_t heads = spec.heads().kv;
  const Span own = Span{0, heads}.part(model.mesh().place().tensor);
  std::vector<Pair> sums(spec.layers() * heads);
  const int64_t samples = ceil_div(kEnoughTokens, job.recipe.sequence_length);
  runner.load_batch(*job.train, 0, std::min(samples, job.recipe.batch.at(0)));
  runner.observe_qkv([&](int64_t layer, ConstTensor qkv, std::span<const float> counted) {
    add_squares(model.workspace().queue(), spec.blocks[layer].attention, qkv, counted,
                std::span(sums).subspan(layer * heads + own.first, own.size()));
  });
  runner.queue_loss();
  runner.observe_qkv({});
  runner.finish();
  model.mesh().world().host().run(
      collective::AllReduce{Tensor::on_host(sums.data(), DType::kF32, 2 * std::ssize(sums))});
  return sums;
}

// Multiplies the pair that two rows of `loaded` make by `rotation`, and stores them in `param`.
void rotate_rows(const ParamInitializer& writer, Param param, const LazyTensor& loaded,
                 const std::array<int64_t, 2>& rows, Pair rotation) {
  const int64_t width = loaded.shape().columns();
  std::array<std::vector<float>, 2> values;
  for (const int part : {0, 1}) {
    values[part].resize(width);
    loaded.read_floats({rows[part], rows[part] + 1}, values[part].data());
  }
  for (int64_t column = 0; column < width; ++column) {
    const Pair rotated = rotation * Pair(values[0][column], values[1][column]);
    values[0][column] = rotated.real();
    values[1][column] = rotated.imag();
  }
  for (const int part : {0, 1}) {
    writer.fill(param, Role::kMaster, {rows[part], rows[part] + 1}, [&](Span, Span columns) {
      return ConstTensor::on_host(&values[part][columns.first], DType::kF32, {1, columns.size()});
    });
  }
}

void rotate_heads(const Weights& loaded, const Model& model, std::span<const Pair> sums) {
  const ParamTable& table = model.params().table();
  const Heads heads = model.spec().heads();
  const ParamInitializer writer(model.params());
  for (int64_t layer = 0; layer < model.spec().layers(); ++layer) {
    const int64_t paired = paired_with_last(model.spec().blocks[layer].attention);
    for (const char* name : {"attention.qkv.weight", "attention.qkv.bias"}) {
      const Param param = table.find(block_prefix(layer) + name);
      for (int64_t head = 0; param && head < heads.query + heads.kv; ++head) {
        const int64_t key = head < heads.query ? head / heads.group() : head - heads.query;
        rotate_rows(writer, param, loaded[param.index],
                    {head * heads.size + paired, (head + 1) * heads.size - 1},
                    std::polar(1.0F, -std::arg(sums[layer * heads.kv + key]) / 2));
      }
    }
  }
}

}  // namespace

bool rotate_last_channels(const Job& job, const Model& model, StepRunner& runner) {
  const auto stays = [](const LayerSpec& layer) {
    const AttentionSpec& attention = layer.attention;
    const int64_t unrotated =
        attention.heads.size - attention.rotary.value_or(RotarySpec()).channels;
    return attention.qk_norm || unrotated == 1;
  };
  if (std::ranges::any_of(model.spec().blocks, stays)) return true;
  // The rows come from the checkpoint again, since under ZeRO a rank may hold half of a pair. It is
  // opened before the slow part, since a run that is still going may prune it.
  Weights loaded;
  runner.consensus().together(
      [&] { loaded = job.source.value().unchecked_weights(model.params().table()); });
  const std::vector<Pair> sums = sum_squared_queries(job, model, runner);
  if (runner.consensus().signal()) return false;
  runner.wait_for_transfers();
  runner.consensus().together([&] { rotate_heads(loaded, model, sums); });
  runner.queue_first_weights();
  info("DMC: each head is rotated so that its queries need their last channel least");
  return true;
}

}  // namespace megalith
