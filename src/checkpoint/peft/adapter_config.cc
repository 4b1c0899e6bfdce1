// Builds a LoraSpec from adapter_config.json or from flags, and writes that file.
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/peft/trainable_tokens.h"

namespace megalith {
namespace {

// Keys that are read, or that only steer how PEFT finds modules and starts or runs them.
const std::set<std::string> kUnderstood{"auto_mapping",
                                        "base_model_name_or_path",
                                        "ensure_weight_tying",
                                        "eva_config",
                                        "exclude_modules",
                                        "fan_in_fan_out",
                                        "inference_mode",
                                        "layers_pattern",
                                        "layers_to_transform",
                                        "load_in_4bit",
                                        "lora_alpha",
                                        "lora_dropout",
                                        "megatron_config",
                                        "megatron_core",
                                        "modules_to_save",
                                        "peft_version",
                                        "qalora_group_size",
                                        "r",
                                        "revision",
                                        "runtime_config",
                                        "target_modules",
                                        "target_parameters",
                                        "trainable_token_indices",
                                        "use_rslora"};

bool is_plain_lora(const std::string& key, const Json& value) {
  if (key == "peft_type") return value == "LORA";
  if (key == "task_type") return value.is_null() || value == "CAUSAL_LM";
  if (key == "bias") return value == "none";
  // Other initialisations, such as PiSSA, also change the base model's weights.
  if (key == "init_lora_weights")
    return value.is_boolean() || value == "gaussian" || value == "eva" || value == "orthogonal";
  return kUnderstood.contains(key) || value.empty() || value == false;
}

std::string last_word(const std::string& name) { return name.substr(name.rfind('.') + 1); }

// PEFT's rule: a target matches a module's whole name, or a suffix that follows a dot.
std::set<std::string> sites_named(const Values& targets, const ModelConfig& model) {
  const std::vector<Module> modules = block_modules(model.in_adapters(), model.spec);
  std::set<std::string> sites;
  for (const std::string& target : targets) {
    bool found = false;
    for (const Module& module : modules) {
      const bool fused = target == "qkv_proj" && module.matrix.ends_with(".qkv");
      if (!fused && target != "all-linear" && !("." + module.name).ends_with("." + target))
        continue;
      sites.insert(fused ? module.matrix : module.site);
      found = true;
    }
    if (found) continue;
    std::set<std::string> known{"all-linear"};
    for (const Module& module : modules)
      known.insert(
          {last_word(module.name), module.matrix.ends_with(".qkv") ? "qkv_proj" : "all-linear"});
    refuse(
        "--lora-target-modules {} names no matrix in this model's blocks; choose among {}{}",
        target, join(Values(known.begin(), known.end()), ", "),
        model.spec.first_experts() ? ", and name routed experts in --lora-target-parameters" : "");
  }
  // With all-linear, qkv_proj takes the place of its parts.
  const bool all = std::ranges::count(targets, "all-linear") > 0;
  for (const Module& module : modules) {
    if (module.site == module.matrix || !sites.contains(module.matrix)) continue;
    if (sites.erase(module.site) > 0 && !all) {
      refuse("--lora-target-modules has qkv_proj, which includes {}; leave one out",
             last_word(module.name));
    }
  }
  return sites;
}

// Names the modules for PEFT by their suffixes, unless a suffix would match other modules too.
std::set<std::string> target_modules(const ModelConfig& config) {
  const std::set<std::string>& sites = config.spec.lora.sites;
  std::set<std::string> whole, brief, others;
  for (const Naming& naming : config.in_saved_adapters()) {
    for (const Module& module : block_modules(naming, config.spec)) {
      const bool adapted = sites.contains(module.site) || sites.contains(module.matrix);
      if (adapted) whole.insert(module.name);
      (adapted ? brief : others).insert(last_word(module.name));
    }
  }
  const auto is_ambiguous = [&](const std::string& word) { return others.contains(word); };
  const bool has_other_towers = config.module_prefix != "model.";
  // PEFT would take the brief names of an MLP's matrices for those of the routed experts too.
  return has_other_towers || config.spec.first_experts() || std::ranges::any_of(brief, is_ambiguous)
             ? whole
             : brief;
}

// Brief names, unless only some layers have the adapter.
std::set<std::string> target_parameters(const ModelConfig& config) {
  std::set<std::string> whole, brief, others;
  for (const ExpertsParameter& each : experts_parameters(config.in_adapters(), config.spec)) {
    const bool adapted = config.spec.lora.sites.contains(each.matrix);
    if (adapted) whole.insert(each.full_name().substr(each.full_name().find("layers.")));
    (adapted ? brief : others).insert("experts." + each.name);
  }
  return std::ranges::any_of(brief, [&](const std::string& name) { return others.contains(name); })
             ? whole
             : brief;
}

bool is_on_experts(const std::string& site) { return contains(site, ".experts."); }

}  // namespace

std::set<std::string> expert_sites_named(const Values& targets, const ModelConfig& model,
                                         const std::string& origin) {
  std::set<std::string> sites;
  for (const std::string& target : targets) {
    bool found = false;
    for (const Naming& naming : model.in_saved_adapters()) {
      for (const ExpertsParameter& each : experts_parameters(naming, model.spec)) {
        if (!("." + each.full_name()).ends_with("." + target)) continue;
        sites.insert(each.matrix);
        found = true;
      }
    }
    if (found) continue;
    refuse(
        "{} {:.80} names no matrix of routed experts, and Megalith adapts no other parameter; {}",
        origin, target,
        model.spec.first_experts() ? "choose among gate_up_proj and down_proj"
                                   : "this model has none");
  }
  return sites;
}

AdapterConfig read_adapter_config(const fs::path& folder) {
  const fs::path path = folder / kAdapterConfigName;
  const Json json = read_json(path);
  const JsonObject config(json, path);
  if (!json.value("target_parameters", Json()).empty() &&
      !json.value("rank_pattern", Json()).empty()) {
    refuse(
        "{} has a rank_pattern, which PEFT adds when target_modules names the experts' gate_proj "
        "and up_proj, and Megalith's "
        "adapters have one rank; merge it with PEFT's merge_and_unload(), or train it with the "
        "experts in target_parameters alone",
        path.string());
  }
  for (const auto& [key, value] : json.items()) {
    if (is_plain_lora(key, value)) continue;
    refuse(
        "{}: \"{}\": {:.60} is not plain LoRA for a causal model, which is all that we run; merge "
        "it with PEFT's merge_and_unload(), and load the result",
        path.string(), key, dump_json(value));
  }
  AdapterConfig adapter{.path = path,
                        .base = config.get<std::string>("base_model_name_or_path", ""),
                        .lora = {.rank = config.get<int64_t>("r", 8),
                                 .alpha = config.get("lora_alpha", 8.0),
                                 .use_rslora = config.get("use_rslora", false),
                                 .dropout = config.get("lora_dropout", 0.0)},
                        .ties_saved_modules = config.get("ensure_weight_tying", false),
                        .load_in_4bit = config.get("load_in_4bit", false)};
  if (config.has("trainable_token_indices"))
    adapter.tokens = read_token_indices(config.at("trainable_token_indices"), path);
  for (const Json& target : json.value("target_parameters", Json()))
    adapter.target_parameters.push_back(target.is_string() ? target.get<std::string>()
                                                           : dump_json(target));
  const LoraSpec& lora = adapter.lora;
  if (lora.rank < 1 || lora.rank > 1 << 12 || lora.dropout < 0 || lora.dropout >= 1) {
    refuse("{}: r {} with lora_dropout {} cannot work; r is from 1 to 4096, and dropout below 1",
           path.string(), lora.rank, lora.dropout);
  }
  if (adapter.base.empty() || adapter.base.find('\0') != std::string::npos)
    refuse("{} names no base; set base_model_name_or_path to the model's folder or name",
           path.string());
  // PEFT resolves a relative path from the current folder, but its author may have meant the
  // adapter's folder.
  if (std::error_code ignored; !fs::exists(adapter.base, ignored)) {
    if (fs::exists(folder / adapter.base, ignored)) {
      adapter.base = folder / adapter.base;
    } else if (config.has("revision")) {
      adapter.base += "@" + config.get<std::string>("revision");
    }
  }
  return adapter;
}

std::string adapter_config_text(const ModelConfig& config) {
  const LoraSpec& lora = config.spec.lora;
  const size_t at = config.base.starts_with('/') ? std::string::npos : config.base.find('@');
  Json json = {{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", config.base.substr(0, at)},
               {"r", lora.rank},
               {"lora_alpha", lora.alpha},
               {"lora_dropout", lora.dropout},
               {"use_rslora", lora.use_rslora},
               {"bias", "none"},
               {"fan_in_fan_out", stores_transposed(config.family)},
               {"target_modules", target_modules(config)}};
  // Servers that are written in typed languages expect a whole number.
  if (std::abs(lora.alpha) < 0x1p53 && lora.alpha == std::floor(lora.alpha))
    json["lora_alpha"] = int64_t(lora.alpha);
  if (at != std::string::npos) json["revision"] = config.base.substr(at + 1);
  if (const auto names = target_parameters(config); !names.empty())
    json["target_parameters"] = names;
  if (config.spec.four_bit) json["load_in_4bit"] = true;
  if (lora.tokens) json["trainable_token_indices"] = token_indices_of(config);
  if (lora.trains_vocabulary) {
    json["modules_to_save"] = {last_word(vocabulary_module(config.in_adapters(), "tokens")),
                               last_word(vocabulary_module(config.in_adapters(), "head"))};
    if (vocabulary_module(config.in_adapters(), "head") != "lm_head")
      json["modules_to_save"].push_back("lm_head");
  }
  return dump_json(json, 2) + "\n";
}

LoraSpec choose_lora(const LoraFlags& flags, const ModelConfig& model) {
  LoraSpec lora = model.spec.lora;
  if (!lora && !flags.rank) {
    if (flags.alpha || flags.dropout || !flags.targets.empty() || !flags.parameters.empty() ||
        !flags.tokens.empty())
      refuse("the --lora- flags need the adapters' rank; add --lora-rank 16");
    return lora;
  }
  const auto on_experts = [&] {
    return expert_sites_named(flags.parameters, model, "--lora-target-parameters");
  };
  if (!lora) {
    lora.rank = *flags.rank;
    lora.alpha = flags.alpha.value_or(2 * double(lora.rank));
    lora.sites = sites_named(flags.targets.empty() ? Values{"all-linear"} : flags.targets, model);
    lora.sites.merge(on_experts());
  }
  const auto require = [&](bool same, std::string_view flag) {
    if (same) return;
    refuse(
        "{} differs from the loaded adapter's (rank {}, alpha {}); leave the flag out, or start a "
        "new adapter, on its `convert --merge-lora` or with --load {}",
        flag, lora.rank, lora.alpha, shell_quoted(model.base));
  };
  require(flags.rank.value_or(lora.rank) == lora.rank, "--lora-rank");
  require(flags.alpha.value_or(lora.alpha) == lora.alpha, "--lora-alpha");
  std::set<std::string> of_experts, of_modules;
  for (const std::string& site : lora.sites)
    (is_on_experts(site) ? of_experts : of_modules).insert(site);
  require(flags.targets.empty() || sites_named(flags.targets, model) == of_modules,
          "--lora-target-modules");
  require(flags.parameters.empty() || on_experts() == of_experts, "--lora-target-parameters");
  if (model.spec.lora && flags.dropout.value_or(lora.dropout) != lora.dropout)
    warn_of("setting-replaced", "--lora-dropout {} takes the place of the adapter's {}",
            *flags.dropout, lora.dropout);
  lora.dropout = flags.dropout.value_or(lora.dropout);
  if (lora.dropout > 0 && !of_experts.empty())
    refuse("adapters on experts take no dropout, as in PEFT; add --lora-dropout 0");
  return lora;
}

}  // namespace megalith
