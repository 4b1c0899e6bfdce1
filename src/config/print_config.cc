#include "config/print_config.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/strings.h"
#include "config/job_file.h"

namespace megalith {

std::vector<ResolvedFlag> resolved_flags(const Resolution& given, const Settings& settings,
                                         RunConfig config, const ModelSpec& spec, bool loaded) {
  ModelFlags& model = config.model;
  std::tie(model.layers, model.hidden_size, model.ffn_hidden_size, model.max_positions) =
      std::tuple(spec.layers(), spec.hidden_size, spec.blocks[0].mlp.hidden_size,
                 spec.max_positions);
  std::tie(model.heads, model.kv_heads, model.head_size) =
      std::tie(spec.heads().query, spec.heads().kv, spec.heads().size);
  std::tie(model.norm, model.norm_epsilon, model.positions) =
      std::tuple(spec.final_norm.kind, spec.final_norm.epsilon, spec.positions());
  if (const auto experts = spec.first_experts()) {
    model.ffn_hidden_size.reset();
    model.experts = {experts->count, experts->top_k, experts->hidden_size};
  }
  FlagTable table;
  add_train_flags(table, config);

  std::set<std::string> settled;
  for (const Flag& flag : table.flags()) {
    if (settings.contains(flag.name)) settled.insert(flag.topic);
  }
  std::vector<ResolvedFlag> flags;
  for (const Flag& flag : table.flags()) {
    if (flag.help.empty() || flag.name == "--print-config") continue;
    if (settings.contains(flag.name)) {
      flags.push_back({flag.name, settings.at(flag.name),
                       given.origins.contains(flag.name)    ? given.origins.at(flag.name)
                       : given.settings.contains(flag.name) ? "the command line"
                                                            : "the checkpoint"});
      continue;
    }
    const Values values = flag.current ? flag.current() : Values();
    if (values.empty() || settled.contains(flag.topic)) continue;
    const bool models =
        loaded && (flag.group.starts_with("Model") || flag.name.ends_with("-dropout"));
    flags.push_back({flag.name, values, models ? "the loaded model" : "default"});
  }
  return flags;
}

std::string config_text(const std::vector<ResolvedFlag>& flags) {
  std::string text;
  for (const auto& [flag, values, origin] : flags) {
    text += fmt::format("{:<48} # {}\n", spelt(flag, values), on_one_line(origin));
  }
  return text;
}

std::string config_yaml(const std::vector<ResolvedFlag>& flags, const Resolution& given) {
  RunConfig unused;
  FlagTable table;
  add_train_flags(table, unused);
  std::string stated, others;
  for (const Flag& flag : table.flags()) {
    // The other trainers' files have been turned into flags.
    if (flag.group == "Config files") continue;
    if (const auto own = given.settings.find(flag.name); own != given.settings.end()) {
      stated += job_file_line(flag, own->second) + "\n";
    } else if (const auto row = std::ranges::find(flags, flag.name, &ResolvedFlag::flag);
               row != flags.end()) {
      others += fmt::format("# {:<46} # {}\n", job_file_line(flag, row->values), row->origin);
    }
  }
  // A job file's own default would be bf16 on a GPU.
  const auto is_given = [&](const char* flag) { return given.settings.contains(flag); };
  if (given.fp32 != Fp32::kUnsaid &&
      std::ranges::none_of(std::array{"--fp32", "--bf16", "--fp16"}, is_given))
    stated += "fp32: true\n";
  return stated + "\n" + others;
}

Json config_json(const std::vector<ResolvedFlag>& flags) {
  Json json;
  for (const auto& [flag, values, origin] : flags)
    json[flag] = {{"values", values}, {"origin", origin}};
  return json;
}

}  // namespace megalith
