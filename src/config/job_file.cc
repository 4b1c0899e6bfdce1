#include "config/job_file.h"

#include <re2/re2.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/log.h"
#include "base/strings.h"
#include "config/dialects/keys.h"
#include "config/dialects/known.h"
#include "config/dialects/trl.h"
#include "io/json.h"
#include "io/yaml.h"

namespace megalith {
namespace {

std::string with_dashes(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name.starts_with("--") ? name : "--" + name;
}

const Flag* flag_for_key(const FlagTable& table, const std::string& key) {
  const auto found = std::ranges::find_if(table.flags(), [&](const Flag& flag) {
    return with_dashes(flag.name) == with_dashes(key) ||
           std::ranges::count(flag.aliases, with_dashes(key), with_dashes) > 0;
  });
  return found == table.flags().end() ? nullptr : &*found;
}

YAML::Node read_mapping(const std::string& path) {
  const YAML::Node root = parse_yaml(read_config_text(path), path);
  if (!root.IsMap()) refuse("{} holds no settings; write a line such as `lr: 1e-4` for each", path);
  return root;
}

bool is_quoted(const YAML::Node& node) { return node.Tag() == "!"; }

std::optional<bool> truth_of(const YAML::Node& node) {
  bool truth = false;
  return !is_quoted(node) && node.IsScalar() && node.Scalar().size() > 1 &&
                 YAML::convert<bool>::decode(node, truth)
             ? std::optional(truth)
             : std::nullopt;
}

// It keeps the order of the keys, which a chat template may print.
std::string yaml_as_json(const YAML::Node& node) {
  if (node.IsNull()) return "null";
  if (const std::optional<bool> truth = truth_of(node)) return *truth ? "true" : "false";
  if (node.IsScalar())
    return !is_quoted(node) && Json::accept(node.Scalar()) ? node.Scalar()
                                                           : dump_json(node.Scalar());
  Values items;
  for (const auto& item : node) {
    items.push_back(node.IsMap() ? dump_json(item.first.Scalar()) + ": " + yaml_as_json(item.second)
                                 : yaml_as_json(item));
  }
  return node.IsMap() ? "{" + join(items, ", ") + "}" : "[" + join(items, ", ") + "]";
}

// Nothing for a null, or a switch that is off.
std::optional<Values> values_for(const Flag& flag, const YAML::Node& node) {
  if (node.IsNull()) return std::nullopt;
  if (const std::optional<bool> truth = truth_of(node);
      truth && flag.arity <= Flag::Arity::kOptional)
    return *truth ? std::optional(Values()) : std::nullopt;
  if (flag.arity == Flag::Arity::kSwitch)
    refuse("{} is a switch; give it true or false", flag.name);
  if (node.IsMap() && flag.value_name == "JSON") return Values{yaml_as_json(node)};
  Values values;
  const auto add = [&](const YAML::Node& item) {
    if (!item.IsScalar() || item.Scalar().find('\0') != std::string::npos)
      refuse("{} takes plain values; put text that has a colon or brackets in quotes", flag.name);
    const std::string& text = values.emplace_back(item.Scalar());
    if (!flag.takes_paths() || fs::exists(text)) return;
    if (truth_of(item) || text == "None")
      refuse("{} takes a path, and has {}; write null for none, or ./{}", flag.name, text, text);
    if (contains(text, "$"))
      refuse("a job file expands no variables; write the path out, or give {} on the command line",
             flag.name);
  };
  if (!node.IsSequence()) add(node);
  for (size_t i = 0; node.IsSequence() && i < node.size(); ++i) add(node[i]);
  if (flag.name == "--split" || flag.name == "--prompt-tokens" || flag.value_name == "N,N")
    return Values{join(values, ",")};
  if (values.size() != 1 && flag.arity != Flag::Arity::kList && !flag.repeats)
    refuse("{} takes one value, and has a list of {}", flag.name, values.size());
  return values.empty() ? std::nullopt : std::optional(flag.with_home_expanded(values));
}

[[noreturn]] void refuse_key(const FlagTable& table, const std::string& key) {
  refuse_trl_name(table, with_dashes(key));
  if (table.on_unknown) table.on_unknown(with_dashes(key));
  Values names;
  for (const Flag& flag : table.flags()) names.push_back(flag.name.substr(2));
  if (const auto meant = closest(with_dashes(key).substr(2), names))
    refuse("{:.60} is unknown; did you mean {}?", key, *meant);
  refuse("{:.60} is unknown; the keys are the flags in --help, without their first two dashes",
         key);
}

// Adds one file's flags, except those that set what `settings` has already. `turned_off` gathers
// the flags that a file sets to false or null, which then override the files that are read later.
void add_job_file(const FlagTable& table, const std::string& path, Settings& settings,
                  std::set<std::string>& turned_off) {
  std::set<std::string> settled = turned_off, seen;
  for (const Flag& flag : table.flags()) {
    // Each split's data can be replaced alone, and --data-path replaces them all.
    const bool is_one_split =
        flag.topic == "data" && flag.name.ends_with("-data-path") && flag.name != "--data-path";
    if (settings.contains(flag.name)) settled.insert(is_one_split ? flag.name : flag.topic);
  }
  Refusals refusals;
  for (const auto& item : read_mapping(path)) {
    refusals.attempt([&] {
      try {
        const Flag* flag = flag_for_key(table, item.first.Scalar());
        if (!flag) refuse_key(table, item.first.Scalar());
        if (flag->name == kJobFileFlag)
          refuse("a job file cannot name another; give both on the command line");
        if (!seen.insert(flag->name).second) refuse("{} is set twice; keep one", flag->name);
        const std::optional<Values> values = values_for(*flag, item.second);
        if (!values) turned_off.insert(flag->name);
        if (!values || settled.contains(flag->topic) || settled.contains(flag->name)) return;
        table.apply({{flag->name, *values}});
        settings[flag->name] = *values;
      } catch (const Error& error) {
        refuse("{}:{}: {}", path, item.first.Mark().line + 1, error.what());
      }
    });
  }
  refusals.throw_any();
}

}  // namespace

void add_job_file_flag(FlagTable& table) {
  table.unstored
      .add_custom(
          kJobFileFlag, Flag::Arity::kOne, "FILE",
          "These flags as YAML, which the command line overrides. JOB.yaml needs no flag before it",
          [](const Values&) {})
      .repeats = true;
}

// Many keys are in both, with other defaults behind them. So the files go by the keys that only one
// has, or else by whether they give a model's shape, as every GPT-NeoX job does.
bool are_job_files(const FlagTable& table, const Values& paths) {
  int64_t only_ours = 0, only_theirs = 0;
  bool has_shape = false, looks_ours = false, has_shared_key = false;
  for (const std::string& path : paths) {
    for (const auto& item : read_mapping(path)) {
      std::string key = item.first.Scalar();
      std::ranges::replace(key, '-', '_');
      const Flag* flag = flag_for_key(table, key);
      const bool is_block = item.second.IsMap() && !(flag && flag->value_name == "JSON");
      const bool is_ours = flag && !is_block;
      const bool is_theirs =
          is_block || find_known(neox_keys(), key) || find_known(deepspeed_keys(), key);
      // A key that neither has, such as one of TRL's, gets the better answer from our own reader.
      only_ours += !is_theirs && (is_ours || is_trl_name(with_dashes(key)));
      only_theirs += is_theirs && !is_ours;
      has_shared_key |= is_ours && is_theirs;
      has_shape |= key == "num_layers" || key == "hidden_size";
      // GPT-NeoX reads only token files, and its precisions are blocks.
      static const RE2 kRows(R"((?i).*\.(jsonl?|csv|parquet))");
      looks_ours |=
          is_ours && (key == "bf16" || key == "fp16" ||
                      (key == "data_path" && RE2::FullMatch(item.second.Scalar(), kRows)));
    }
  }
  if (only_ours + only_theirs > 0 || has_shape) return only_ours > only_theirs;
  if (looks_ours) return true;
  if (!has_shared_key) return false;  // GPT-NeoX's reader will say what is wrong with it.
  refuse(
      "{0} could hold Megalith's flags or GPT-NeoX's settings, whose defaults differ; give it as "
      "--config {0} or as --neox-config {0}",
      shell_quoted(paths[0]));
}

void expand_job_files(const FlagTable& table, Settings& settings) {
  const auto files = settings.extract(kJobFileFlag);
  if (files.empty()) return;
  std::set<std::string> turned_off;
  for (auto path = files.mapped().rbegin(); path != files.mapped().rend(); ++path)
    add_job_file(table, *path, settings, turned_off);
}

std::string job_file_line(const Flag& flag, const Values& values) {
  YAML::Emitter out;
  const bool is_list = values.size() > 1;
  if (values.empty()) out << true;
  if (is_list) out << YAML::Flow << YAML::BeginSeq;
  for (const std::string& value : values) {
    // The emitter would leave "no" bare, and spread a line break over two lines.
    if (truth_of(YAML::Node(value)) || value != on_one_line(value)) out << YAML::DoubleQuoted;
    out << value;
  }
  if (is_list) out << YAML::EndSeq;
  return fmt::format("{}: {}", flag.name.substr(2), out.c_str());
}

}  // namespace megalith
