#include "train/job/long_context.h"

#include "base/log.h"
#include "model/config/family.h"
#include "model/config/rope.h"

namespace megalith {
namespace {

// The object that holds the settings of the layers with no window. It is made if there is none.
Json& settings_in(Json& text) {
  const auto holds = [&](const char* key) { return text.contains(key) && text[key].is_object(); };
  if (holds("rope_scaling") || !holds("rope_parameters")) return text["rope_scaling"];
  Json& all = text["rope_parameters"];
  return all.contains("full_attention") ? all["full_attention"] : all;
}

std::string with_rotary(const ModelConfig& model, const RotarySpec& before,
                        const RotarySpec& wanted, const Json& yarn) {
  Json json = parse_json(saved_config_text(model, DType::kF32), "config.json");
  Json& text = model.is_tower && json.contains("text_config") ? json["text_config"] : json;
  Json& settings = settings_in(text);
  if (wanted.base != before.base) {
    if (settings.is_object() && (settings.contains("rope_theta") || !text.contains("rope_theta")))
      settings["rope_theta"] = wanted.base;
    text["rope_theta"] = wanted.base;
    if (text.contains("rotary_emb_base")) text["rotary_emb_base"] = wanted.base;
  }
  const bool is_rescaled =
      wanted.factor != before.factor || wanted.original_positions != before.original_positions;
  if (is_rescaled || !yarn.is_null()) {
    Json kept = !yarn.is_null() ? yarn : write_rope_scaling(wanted);
    if (kept.is_null()) kept = {{"rope_type", "default"}};
    for (const char* key :
         {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}) {
      if (settings.contains(key)) kept[key] = settings[key];
    }
    settings = kept;
    text.erase("original_max_position_embeddings");
  }
  return dump_json(json, 2);
}

}  // namespace

void lengthen_context(Job& job) {
  ModelConfig& model = job.model;
  const RunConfig& config = job.config;
  const std::optional<RotarySpec> before = long_range_rotary(model.spec);
  if (!before && config.yarn_factor)
    refuse("--yarn-factor needs a model with rotary positions; leave it out");
  if (!before) return;
  const RotarySpec wanted = with_rotary_flags(config.model, *before);
  if (config.yarn_factor && wanted.factor != before->factor)
    refuse("--yarn-factor and another scaling of the rotary positions are both given; keep one");
  const bool adds_yarn =
      config.yarn_factor && !(before->yarn && before->yarn->factor == config.yarn_factor);
  if (wanted == *before && !adds_yarn) return;

  const int64_t context = model.spec.max_positions;
  const int64_t longer =
      config.model.max_positions.value_or(std::max(config.sequence_length.value_or(0), context));
  const std::optional<int64_t> earlier = parse_run_config(job.earlier_settings).sequence_length;
  if (longer <= context && !(earlier && config.sequence_length > earlier)) {
    if (adds_yarn)
      refuse("--yarn-factor goes with a longer context; give a --seq-length above {}", context);
    return;
  }
  if (config.lora.rank || model.spec.lora) {
    refuse(
        "an adapter cannot record new rotary settings; tune without --lora-rank, or write them "
        "into "
        "the config.json of a copy of the base");
  }

  model.spec.max_positions = longer;
  ModelSpec spec = model.spec;
  if (model.family == kOwnFamily && !adds_yarn) {
    for (LayerSpec& layer : spec.blocks) {
      if (layer.attention.rotary) layer.attention.rotary = wanted;
    }
    model.text = make_model_config(
                     spec, model.dropout,
                     model.end_tokens.empty() ? std::nullopt : std::optional(model.end_tokens[0]))
                     .text;
  } else {
    const int64_t original = before->yarn       ? before->yarn->original_positions
                             : longer > context ? context
                                                : *earlier;
    const Json yarn = {{"rope_type", "yarn"},
                       {"factor", config.yarn_factor.value_or(1)},
                       {"original_max_position_embeddings", original}};
    model.text = with_rotary(model, *before, wanted, adds_yarn ? yarn : Json());
  }
  // The model takes its settings from the text that is saved, so the two cannot differ.
  spec = parse_model_config(model.text, "config.json").spec;
  for (size_t i = 0; i < spec.blocks.size(); ++i)
    model.spec.blocks[i].attention.rotary = spec.blocks[i].attention.rotary;
  const RotarySpec after = long_range_rotary(model.spec).value();
  if (adds_yarn && !after.yarn) refuse("this family's config.json has no YaRN; use --rotary-base");
  info(
      "the context is {} positions (it was {}), with a rotary base of {:g} (it was {:g}) and a "
      "scaling of {:g}",
      longer, context, after.base, before->base, after.yarn ? after.yarn->factor : after.factor);
}

}  // namespace megalith
