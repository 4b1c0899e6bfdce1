// The plain optimizer and `fully_reshardable` store each tensor as its weight is stored, and
// `fully_sharded_model_space` flattens those. `dp_reshardable` and `dp_zero_gather_scatter` store
// each rank's buffers, which hold its parameters from last to first.
#include "checkpoint/megatron/dist_adam.h"

#include <re2/re2.h>

#include "base/strings.h"
#include "checkpoint/megatron/adam.h"
#include "checkpoint/megatron/chunks.h"

namespace megalith {
namespace {

constexpr std::string_view kOfRank = "optimizer.distributed.dp_group_idx_";

std::optional<Role> role_named(std::string_view name) {
  if (name == "param" || name == "fp32_param") return Role::kMaster;
  if (name == "exp_avg") return Role::kExpAvg;
  if (name == "exp_avg_sq") return Role::kExpAvgSq;
  return std::nullopt;
}

[[noreturn]] void refuse_unknown(const DistRun& run, const std::string& name) {
  not_loaded("{} keeps them in a form that Megalith does not read, such as {:.200}",
             run.folder.string(), name);
}

AdamState adam_by_name(DistFolder& files, const DistRun& run, const ParamTable& table) {
  static const RE2 kState(R"((?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+))");
  std::map<Role, NamedLazyTensors> states;
  for (const auto& [name, tensor] : files.tensors()) {
    if (!contains(name, "optimizer.")) continue;
    std::string state, own;
    RE2::FullMatch(name, kState, &state, &own);
    const std::optional<Role> role = role_named(state);
    const auto weight = files.tensors().find(own);
    if (!role || weight == files.tensors().end()) refuse_unknown(run, name);
    const std::vector<int64_t>& shape = weight->second.shape;
    tensor.shape == shape ? unstack(files, own, tensor, run.folder, states[*role])
                          : unflatten(files, own, tensor, shape, run.folder, states[*role]);
  }
  RankAdam adam(run.folder, 1);
  for (const auto& [role, named] : states) adam.add(role, 0, named);
  return adam.join(run.architecture, table, run.counters);
}

struct BucketPlace {
  int chain = 0, buffer = 0, stage = 0, bucket = 0;  // A rank has a buffer for each virtual stage.

  // From the model's last parameter to its first.
  auto order() const { return std::tuple(-chain, -buffer, -stage, bucket); }
  bool operator<(const BucketPlace& other) const { return order() < other.order(); }
};

struct FlatBuffers {
  std::map<int, std::map<BucketPlace, RoleTensors>> by_rank;  // By tensor rank.
  AdamCounters counters;
};

// Megatron numbers the ranks of one model with the tensor rank running fastest.
RoleTensors& bucket_at(FlatBuffers& buffers, const DistRun& run, int rank, BucketPlace place) {
  place.stage = rank / run.tensor_ranks;
  return buffers.by_rank[rank % run.tensor_ranks][place];
}

int chain_of(const std::string& digits) { return int(parse_integer(digits).value_or(0)); }

FlatBuffers read_buffers(DistFolder& files, const DistRun& run) {
  constexpr int64_t kMaxBuffers = 1 << 16;
  static const std::string kStart =
      R"((?:chained_(\d{1,4})\.)?)" + RE2::QuoteMeta(std::string(kOfRank)) + R"((\d{1,6})\.)";
  static const RE2 kBucket(kStart + R"(gbuf_idx_(\d{1,4})\.dtype_.*\.bucket_idx_(\d{1,6})\.(\w+))");
  static const RE2 kObject(kStart + R"((optimizer|grad_scaler|param_state)/.*)");
  FlatBuffers buffers;
  std::string chain, what;
  int rank = 0;
  for (const auto& [name, tensor] : files.tensors()) {
    if (!contains(name, "optimizer.")) continue;
    BucketPlace place;
    const bool known =
        RE2::FullMatch(name, kBucket, &chain, &rank, &place.buffer, &place.bucket, &what);
    const std::optional<Role> role = role_named(what);
    if (!known || !role || tensor.shape.size() != 1) refuse_unknown(run, name);
    place.chain = chain_of(chain);
    bucket_at(buffers, run, rank, place)[*role] =
        flat_cells(files, name, tensor, run.folder).at({});
  }
  for (const auto& [name, range] : files.objects()) {
    if (!RE2::FullMatch(name, kObject, &chain, &rank, &what)) continue;
    if (what != "param_state" && rank > 0) continue;
    const std::unique_ptr<TorchFile> file = files.open(range);
    const PyValue& saved = file->root().item(0);
    if (what == "optimizer") {
      buffers.counters.steps = adam_counters(*file, saved).steps;
    } else if (what == "grad_scaler") {
      buffers.counters.loss_scale = megatron_loss_scale(*file, saved);
    } else {
      for (auto& [number, buffer] : gathered_buffers(*file, saved)) {
        if (number > kMaxBuffers) refuse_unknown(run, name);
        bucket_at(buffers, run, rank, {chain_of(chain), int(number)}) = std::move(buffer);
      }
    }
  }
  return buffers;
}

// Transformer Engine keeps the first norm inside the attention's second module.
enum class Modules { kTransformerEngine, kLocal };

// In the order of named_parameters(), which the checkpoint does not store.
std::vector<ParamSpec> megatron_parameters(const ParamTable& table, int64_t layers, Modules modules,
                                           bool has_tied_copy) {
  Values in_layer{"attention.out",      "norm1", "attention.qkv", "attention.query_norm",
                  "attention.key_norm", "norm2", "mlp.up",        "mlp.down"};
  if (modules == Modules::kLocal) std::swap(in_layer[0], in_layer[1]);
  std::vector<ParamSpec> parameters;
  const auto add = [&](const std::string& module) {
    for (const char* ending : {".weight", ".bias"}) {
      if (const Param param = table.find(module + ending)) parameters.push_back(table[param]);
    }
  };
  add("tokens");
  add("positions");
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (const std::string& module : in_layer) add(fmt::format("blocks.{}.{}", layer, module));
  }
  add("final_norm");
  add(has_tied_copy ? "tokens" : "head");
  if (has_tied_copy) parameters.back().name = "head.weight";
  return parameters;
}

Shape piece_of(const ParamSpec& param, int ranks) {
  const Shape& whole = param.shape;
  if (param.shard_dim == ShardDim::kRows) return whole.with_rows(whole.rows() / ranks);
  return param.shard_dim == ShardDim::kColumns ? Shape(whole.rows(), whole.columns() / ranks)
                                               : whole;
}

// Each bucket takes parameters until it is used up, so the stages may have any numbers of layers.
bool split_buckets(const std::map<BucketPlace, RoleTensors>& buckets, std::vector<ParamSpec> left,
                   int64_t alignment, Partition rank, RankAdam& adam) {
  for (const auto& [place, bucket] : buckets) {
    if (bucket.size() != 3) return false;
    const int64_t size = bucket.at(Role::kMaster).shape().size();
    for (int64_t first = 0; first < size; left.pop_back()) {
      if (left.empty()) return false;
      const Shape piece = piece_of(left.back(), rank.count);
      const Span span{first, first + piece.size()};
      for (const auto& [role, flat] : bucket) {
        if (flat.shape() != Shape(size) || span.empty() || span.end > size) return false;
        adam.add(role, rank.index,
                 {{to_megatron_name(left.back().name), flat.rows(span).folded(piece)}});
      }
      first = round_up(span.end, alignment);
    }
  }
  return left.empty();
}

// For a matrix, it is enough to compare a sample of rows that touches every rank's shard.
bool rounds_to(const LazyTensor& master, const LazyTensor& weight, int ranks) {
  if (weight.shape().rank() == 1) return distance(weight, master) <= kMasterRounding;
  const int64_t rows = weight.shape().rows();
  std::vector<NamedTensor::Run> some;
  for (int64_t row = 0; row < rows; row += std::max<int64_t>(1, rows / 8 / ranks))
    some.push_back({row, 1});
  return distance(weight.gather(some), master.gather(some)) <= kMasterRounding;
}

std::optional<AdamState> cut_buffers(const FlatBuffers& buffers, const DistRun& run,
                                     const ParamTable& table, Modules modules, int64_t alignment) {
  const ModelSpec& spec = run.architecture.spec;
  RankAdam adam(run.folder, run.tensor_ranks);
  for (const auto& [rank, buckets] : buffers.by_rank) {
    const BucketPlace &last = buckets.begin()->first, &first = buckets.rbegin()->first;
    const bool has_tied_copy = spec.tied_head && last.stage != first.stage;
    if (!split_buckets(buckets, megatron_parameters(table, spec.layers(), modules, has_tied_copy),
                       alignment, {rank, run.tensor_ranks}, adam))
      return std::nullopt;
  }
  try {
    return adam.join(run.architecture, table, buffers.counters);
  } catch (const Error&) {
    return std::nullopt;  // The ranks' copies of a replicated vector differ.
  }
}

AdamState adam_in_buffers(const FlatBuffers& buffers, const DistRun& run, const ParamTable& table,
                          const Weights& weights) {
  for (const int64_t alignment : kBufferAlignments) {
    for (const Modules modules : {Modules::kTransformerEngine, Modules::kLocal}) {
      const std::optional<AdamState> adam = cut_buffers(buffers, run, table, modules, alignment);
      bool fits = adam.has_value();
      for (size_t i = 0; adam && fits && i < weights.size(); ++i)
        fits = rounds_to(adam->masters[i], weights[i], run.tensor_ranks);
      if (adam && fits) return *adam;
    }
  }
  not_loaded("the buffers in {} do not follow the model's order", run.folder.string());
}

}  // namespace

AdamState read_dist_adam(const DistRun& run, const ParamTable& table, const Weights& weights) {
  DistFolder files(run.folder);
  const auto of_a_rank = [](const auto& entry) { return contains(entry.first, kOfRank); };
  if (std::ranges::none_of(files.objects(), of_a_rank)) return adam_by_name(files, run, table);
  const ModelSpec& spec = run.architecture.spec;
  if (spec.first_experts() || spec.blocks[0].attention.latent)
    not_loaded("{} keeps those of experts in flat buffers, whose order Megalith does not know",
               run.folder.string());
  return adam_in_buffers(read_buffers(files, run), run, table, weights);
}

}  // namespace megalith
