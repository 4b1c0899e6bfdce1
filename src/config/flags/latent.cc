#include "config/flags/latent.h"

#include "model/config/rope.h"

namespace megalith {
namespace {

constexpr const char* kLatentOrigin = "the settings of latent attention";
constexpr LatentSpec kMegatronsLatent{.kv_rank = 32, .head = {128, 64, 128}};

void set_latent_rotary(const Json& yarn, bool is_yarn, int64_t positions,
                       AttentionSpec& attention) {
  LatentSpec& latent = attention.latent.value();
  latent.query_factor = latent_query_factor(yarn, kLatentOrigin);
  const bool scales = is_yarn && yarn["factor"] > 1;
  // In these cases transformers' formula is not Megatron's.
  if (scales ? yarn["mscale"] == 0 || (yarn["mscale_all_dim"] == 0 && yarn["mscale"] != 1)
             : latent.query_factor != 1)
    refuse(
        "Megalith does not implement this mscale and mscale_all_dim with this rope_type; make both "
        "1, with yarn");
  const Json config = {{"rope_scaling", scales ? yarn : Json()}};
  Values lacking;
  ConfigReader keys({config, kLatentOrigin}, lacking);
  attention.rotary =
      read_rotary(keys, {attention.rotary.value().base}, latent.head.rotary, positions);
}

}  // namespace

void add_latent_flags(FlagTable& table, LatentFlags& f) {
  constexpr Range kWeights{0, 1e3};
  table.unstored.add("--multi-latent-attention", f.on,
                     "DeepSeek's attention, through vectors of low rank");
  table.unstored.add("--q-lora-rank", f.query_rank, kSize, "That of its queries (default none)");
  table.unstored.add("--kv-lora-rank", f.kv_rank, kSize,
                     "That of its keys and values (default 32)");
  table.unstored.add("--qk-head-dim", f.plain_size, kSize,
                     "Channels of its heads that do not turn (default 128)");
  table.unstored.add("--qk-pos-emb-head-dim", f.rotary_size, kSize, "Those that do (default 64)");
  table.unstored.add("--v-head-dim", f.value_size, kSize, "Channels of its values (default 128)");
  table.unstored.add("--rope-type", "NAME", f.rope_type,
                     "Its positions: yarn (the default) or rope");
  table.unstored.add("--rotary-scaling-factor", f.factor, {1, 1e6},
                     "Its YaRN's factor, from 4,096 positions (default 1)");
  table.unstored.add("--mscale", f.mscale, kWeights,
                     "How that scales the channels that turn (default 1)");
  table.unstored.add("--mscale-all-dim", f.mscale_all_dim, kWeights,
                     "And all the channels (default 0)");
}

void overlay_latent_attention(const LatentFlags& f, ModelSpec& spec) {
  const bool has_any = f.on || spec.blocks[0].attention.latent;
  if (!f.rope_type.empty() && f.rope_type != "rope" && (f.rope_type != "yarn" || !has_any))
    refuse("--rope-type {:.40} is not implemented; use rope, or yarn with --multi-latent-attention",
           f.rope_type);
  if (!has_any) return;
  for (LayerSpec& layer : spec.blocks) {
    AttentionSpec& attention = layer.attention;
    if (!attention.rotary)
      refuse("latent attention needs rotary positions; add --position-embedding-type rope");
    const bool is_new = !attention.latent;
    Json before = is_new ? Json() : write_latent_yarn(attention);
    if (before.is_null())
      before = {{"rope_type", "yarn"},
                {"factor", 1},
                {"original_max_position_embeddings", 4096},
                {"mscale", 1},
                {"mscale_all_dim", 0}};
    Json yarn = before;
    if (f.factor) yarn["factor"] = *f.factor;
    if (f.original_positions) yarn["original_max_position_embeddings"] = *f.original_positions;
    if (f.mscale) yarn["mscale"] = *f.mscale;
    if (f.mscale_all_dim) yarn["mscale_all_dim"] = *f.mscale_all_dim;

    LatentSpec latent = attention.latent.value_or(kMegatronsLatent);
    LatentHead& head = latent.head;
    latent.query_rank = f.query_rank.value_or(latent.query_rank);
    latent.kv_rank = f.kv_rank.value_or(latent.kv_rank);
    head = {f.plain_size.value_or(head.plain), f.rotary_size.value_or(head.rotary),
            f.value_size.value_or(head.value), head.pairs_are_adjacent};
    // Megatron ignores --kv-channels and the query groups here, and --qk-layernorm means the norms
    // on the vectors of low rank.
    attention.heads = {attention.heads.query, attention.heads.query, head.size()};
    attention.qk_norm = false;
    attention.latent = latent;
    if (is_new || yarn != before || f.rope_type == "rope")
      set_latent_rotary(yarn, f.rope_type != "rope", spec.max_positions, attention);
  }
}

Values unused_latent_flags(const Settings& given, const ModelSpec& spec) {
  if (spec.blocks[0].attention.latent) return {};
  LatentFlags flags;
  FlagTable table;
  add_latent_flags(table, flags);
  Values idle;
  for (const Flag& flag : table.flags()) {
    if (given.contains(flag.name)) idle.push_back(flag.name + " (without latent attention)");
  }
  return idle;
}

}  // namespace megalith
