#include "checkpoint/hf/names.h"

#include "model/config/family.h"
#include "model/linears.h"

namespace megalith {
namespace {

using Runs = std::vector<NamedTensor::Run>;

const TensorNames& names_of_family(const std::string& model_type) {
  const Family* family = find_family(model_type);
  MEGALITH_CHECK(family != nullptr);
  return family->names;
}

const NameRule* find_rule(const Naming& naming, std::string_view ours) {
  const std::vector<NameRule>& rules = names_of_family(naming.family).rules;
  const auto found = std::ranges::find(rules, ours, &NameRule::ours);
  return found == rules.end() ? nullptr : &*found;
}

// A layer of -1 stands for what lies in no block.
std::string their_name(const Naming& naming, int64_t layer, std::string_view theirs) {
  constexpr std::string_view kModel = "model.";
  const std::string name =
      layer < 0
          ? std::string(theirs)
          : fmt::format("{}{}.{}", names_of_family(naming.family).block_prefix, layer, theirs);
  if (name.starts_with(kModel)) return naming.prefix + name.substr(kModel.size());
  // In such files a whole language model, with its head, is one module.
  return naming.prefix == "language_model.model." ? "language_model." + name : name;
}

Runs interleaved_by_head(const Heads& heads) {
  Runs runs;
  for (int64_t head = 0; head < heads.query_width(); head += heads.size) {
    for (const int64_t part : {0, 1, 2})
      runs.push_back({part * heads.query_width() + head, heads.size});
  }
  return runs;
}

// A family names either a whole linear layer or each of its sections. Our own names both, and then
// the sections count.
void add_modules(const Naming& naming, const ModelSpec& spec, int64_t layer,
                 const LinearShape& linear, std::vector<Module>& modules) {
  const std::string prefix = layer < 0 ? "" : block_prefix(layer), matrix = prefix + linear.name;
  const auto rule_for = [&](const std::string& name) {
    const bool is_shared = name.starts_with("mlp.") && spec.blocks[layer].experts;
    const NameRule* own =
        is_shared ? find_rule(naming, "shared" + name.substr(name.find('.'))) : nullptr;
    return own ? own : find_rule(naming, name);
  };
  const NameRule* whole = rule_for(linear.name);
  if (whole && (naming.family != kOwnFamily || linear.sections.size() == 1)) {
    modules.push_back({their_name(naming, layer, whole->theirs), matrix, matrix,
                       whole->layout == Arrangement::kByHead ? interleaved_by_head(spec.heads())
                                                             : Runs{{0, linear.out()}},
                       whole->layout == Arrangement::kTransposed});
    return;
  }
  for (int64_t row = 0; const auto& [name, section] : linear.sections) {
    const NameRule* rule = rule_for(name);
    MEGALITH_CHECK(rule != nullptr);
    if (row == 0 || modules.back().site != prefix + name)
      modules.push_back(
          {their_name(naming, layer, rule->theirs), matrix, prefix + name, {{row, 0}}});
    modules.back().runs[0].count += section.rows;
    row += section.rows;
  }
}

// The rule for a module or for one of its tensors, and the ending that its name still needs.
std::pair<const NameRule*, std::string> rule_and_ending(const Naming& naming,
                                                        const std::string& module,
                                                        const std::string& ending) {
  if (const NameRule* exact = find_rule(naming, module + ending)) return {exact, ""};
  return {find_rule(naming, module), ending};
}

// `whole` has all the rows of a layer's "experts.up" or "experts.down".
void add_experts(const Naming& naming, int64_t layer, const std::string& module,
                 const std::string& our_ending, int64_t experts, NamedTensor whole,
                 std::vector<NamedTensor>& tensors) {
  const auto [own_rule, ending] = rule_and_ending(naming, module, our_ending);
  std::vector<const NameRule*> rules{own_rule};
  if (!own_rule) rules = {find_rule(naming, "experts.gate"), find_rule(naming, "experts.value")};
  if (const Arrangement layout = rules[0]->layout; layout != Arrangement::kEachExpert) {
    whole.name = their_name(naming, layer, rules[0]->theirs) + ending;
    whole.experts = experts;
    whole.transposed = layout == Arrangement::kTransposedExperts && our_ending == ".weight";
    whole.alternates = layout == Arrangement::kTransposedExperts && module == "experts.up";
    return tensors.push_back(std::move(whole));
  }
  const int64_t rows = whole.runs[0].count / experts / std::ssize(rules);
  for (int64_t expert = 0, row = 0; expert < experts; ++expert) {
    for (const NameRule* rule : rules) {
      const std::string name = fmt::format(fmt::runtime(rule->theirs), expert) + ending;
      tensors.push_back({their_name(naming, layer, name), whole.param, {{row, rows}}});
      row += rows;
    }
  }
}

}  // namespace

Shape NamedTensor::shape(const ParamTable& table) const {
  const Shape ours = table[param].shape;
  int64_t rows = 0;
  for (const Run& run : runs) rows += run.count;
  if (experts_vary_fastest) return {rows / experts, ours.columns() * experts};
  return transposed ? Shape(matrices() * ours.columns(), rows / matrices()) : ours.with_rows(rows);
}

std::vector<int64_t> NamedTensor::dimensions(const ParamTable& table) const {
  const Shape flat = shape(table);
  if (experts_vary_fastest) return {flat.rows(), flat.columns()};
  if (experts > 0 && flat.rank() == 1) return {experts, flat.rows() / experts};
  if (experts > 0) return {experts, flat.rows() / experts, flat.columns()};
  if (is_convolution) return {flat.rows(), 1, flat.columns()};
  return flat.rank() == 1 ? std::vector{flat.rows()} : std::vector{flat.rows(), flat.columns()};
}

std::vector<NamedTensor> name_tensors(const Naming& naming, const ModelSpec& spec,
                                      const ParamTable& table, bool with_buffers) {
  const bool is_ours = naming.family == kOwnFamily;
  std::map<std::string, std::vector<Module>> by_matrix;
  for (const Module& module : is_ours ? std::vector<Module>() : block_modules(naming, spec))
    by_matrix[module.matrix].push_back(module);

  std::vector<NamedTensor> tensors;
  for (const Param param : table.all()) {
    const ParamSpec& ours = table[param];
    if (ours.frozen() && !(with_buffers && ours.is_buffer)) continue;
    const Runs all_rows{{0, ours.shape.rows()}};
    if (is_ours) {
      tensors.push_back({ours.name, param, all_rows});
      continue;
    }
    // "blocks.3.mlp.up.bias" is the layer 3, the module "mlp.up" and the ending ".bias".
    const size_t end = ours.name.ends_with(".weight") || ours.name.ends_with(".bias")
                           ? ours.name.rfind('.')
                           : ours.name.size();
    const std::string path = ours.name.substr(0, end), ending = ours.name.substr(end);
    if (const auto found = by_matrix.find(path); found != by_matrix.end()) {
      for (const Module& module : found->second)
        tensors.push_back({module.name + ending, param, module.runs,
                           module.transposed && ours.shape.rank() == 2});
      continue;
    }
    const int64_t layer = path.starts_with(block_prefix(ours.unit - 1)) ? ours.unit - 1 : -1;
    const std::string module = layer < 0 ? path : path.substr(block_prefix(layer).size());
    if (ours.experts > 0) {
      add_experts(naming, layer, module, ending, ours.experts, {.param = param, .runs = all_rows},
                  tensors);
      continue;
    }
    const auto [rule, their_ending] = rule_and_ending(naming, module, ending);
    MEGALITH_CHECK(rule != nullptr);
    tensors.push_back({.name = their_name(naming, layer, rule->theirs) + their_ending,
                       .param = param,
                       .runs = all_rows,
                       .is_convolution = rule->layout == Arrangement::kConvolution});
  }
  return tensors;
}

std::vector<Module> block_modules(const Naming& naming, const ModelSpec& spec) {
  std::vector<Module> modules;
  if (spec.per_layer_size > 0) add_modules(naming, spec, -1, per_layer_projection(spec), modules);
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    for (const LinearShape& linear : linears_of(spec, spec.blocks[layer]))
      add_modules(naming, spec, layer, linear, modules);
  }
  return modules;
}

std::vector<ExpertsParameter> experts_parameters(const Naming& naming, const ModelSpec& spec) {
  const NameRule *module = find_rule(naming, "experts"),
                 *up = find_rule(naming, "experts.up.weight");
  std::vector<ExpertsParameter> parameters;
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    const std::optional<ExpertsSpec>& experts = spec.blocks[layer].experts;
    if (!experts) continue;
    const std::string name = their_name(naming, layer, module ? module->theirs : "mlp.experts");
    parameters.push_back({name, "gate_up_proj", block_prefix(layer) + "experts.up", experts->count,
                          up && up->layout == Arrangement::kTransposedExperts});
    parameters.push_back({name, "down_proj", block_prefix(layer) + "experts.down", experts->count});
  }
  return parameters;
}

std::string vocabulary_module(const Naming& naming, std::string_view ours) {
  return their_name(naming, -1, find_rule(naming, ours)->theirs);
}

bool stores_transposed(const std::string& family) {
  return std::ranges::count(names_of_family(family).rules, Arrangement::kTransposed,
                            &NameRule::layout) > 0;
}

bool stores_each_expert(const std::string& family) {
  return std::ranges::count(names_of_family(family).rules, Arrangement::kEachExpert,
                            &NameRule::layout) > 0;
}

std::vector<std::string> other_spellings(const std::string& name) {
  if (name == "embed_out.weight") return {"lm_head.weight"};
  // transformers has other names in memory for Mixtral's and Granite's experts.
  constexpr std::string_view kBlock = "block_sparse_moe.";
  if (const size_t at = name.find(kBlock); at != name.npos) {
    const std::string layer = name.substr(0, at), rest = name.substr(at + kBlock.size());
    if (rest == "router.layer.weight") return {layer + "block_sparse_moe.router.weight"};
    if (rest == "input_linear.weight") return {layer + "block_sparse_moe.experts.gate_up_proj"};
    if (rest == "output_linear.weight") return {layer + "block_sparse_moe.experts.down_proj"};
    for (const auto& [saved, held] :
         {std::pair("w1.weight", "gate"), {"w3.weight", "up"}, {"w2.weight", "down"}}) {
      if (rest.ends_with(saved))
        return {
            fmt::format("{}mlp.{}{}_proj.weight", layer, rest.substr(0, rest.rfind(saved)), held)};
    }
    return {layer + "mlp." + rest};
  }
  // A model saved without its head has no outer prefix.
  for (const std::string_view outer : {"transformer.", "gpt_neox.", "model."}) {
    if (name.starts_with(outer)) return {name.substr(outer.size())};
  }
  return {};
}

bool is_derived_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attention.bias") ||
         name.ends_with(".masked_bias") || name.ends_with(".inv_freq");
}

}  // namespace megalith
