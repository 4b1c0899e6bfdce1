// An adapter's tensors: their names, their reading, and their merging into the base.
#include "checkpoint/peft/adapter.h"

#include "base/strings.h"
#include "checkpoint/hf/matcher.h"
#include "checkpoint/load.h"
#include "checkpoint/peft/trainable_tokens.h"
#include "formats/safetensors.h"

namespace megalith {
namespace {

std::string peft_name(const std::string& module, std::string_view part = "") {
  return fmt::format("base_model.model.{}{}.weight", module, part);
}

std::string peft_rows_name(const std::string& module) {
  return fmt::format("base_model.model.{}.token_adapter.trainable_tokens_delta", module);
}

// An adapter names a tower's modules as the class that trained it did, and transformers has had
// several. One that was trained on text alone may have adapters on other towers, which never moved.
void respell_towers(NamedLazyTensors& tensors, const Naming& naming) {
  const std::string outer = "base_model.model.";
  NamedLazyTensors renamed;
  for (const auto& [name, tensor] : tensors) {
    std::string usual = name;
    for (const std::string_view prefix : kTextPrefixes) {
      if (!name.starts_with(outer + std::string(prefix))) continue;
      const std::string rest = name.substr(outer.size() + prefix.size());
      if (rest.starts_with("layers.") || rest.starts_with("embed_tokens") ||
          rest.starts_with("per_layer_"))
        usual = fmt::format("{}{}{}", outer, naming.prefix, rest);
      break;
    }
    if (name.starts_with(outer + "language_model.lm_head"))
      usual = outer + name.substr(name.find("lm_head"));
    renamed[usual] = tensor;
  }
  tensors = renamed;
  for (const auto& [name, b] : renamed) {
    const size_t at = name.find(kLoraB);
    if (at == std::string::npos || name.starts_with(outer + naming.prefix + "layers.") ||
        contains(name, "per_layer_model") || !b.is_zero())
      continue;
    tensors.erase(name);
    tensors.erase(std::string(name).replace(at, kLoraB.size(), kLoraA));
  }
}

// Normalises tensor names. The head may be called lm_head in any family, and PEFT wraps a matrix
// that has trainable tokens in another module.
void respell(NamedLazyTensors& tensors, const Naming& naming) {
  const auto rename = [&](const std::string& from, const std::string& to) {
    if (auto found = tensors.extract(from)) tensors[to] = std::move(found.mapped());
  };
  const std::string head = vocabulary_module(naming, "head");
  for (const std::string& module : Values{vocabulary_module(naming, "tokens"), head, "lm_head"})
    rename(peft_name(module, ".token_adapter.base_layer"), peft_name(module));
  rename(peft_name("lm_head"), peft_name(head));
  rename(peft_rows_name(head), peft_rows_name("lm_head"));
}

fs::path tensor_file(const fs::path& folder) {
  for (const char* ending : {".safetensors", ".bin"}) {
    if (fs::path path = folder / (std::string(kAdapterStem) + ending); fs::exists(path))
      return path;
  }
  not_loaded("{} has no {}.safetensors; copy it there", folder.string(), kAdapterStem);
}

// Finds the adapters' sites from the tensors, whatever patterns chose them. Parts of a fused matrix
// that share one A in every layer count as one adapter.
std::set<std::string> sites_in(const NamedLazyTensors& tensors, const ModelConfig& base) {
  std::set<std::string> separate, fused;
  const LazyTensor* query = nullptr;
  bool shared = true;
  for (const Module& module : block_modules(base.in_adapters(), base.spec)) {
    const auto found = tensors.find(peft_name(module.name, kLoraA));
    const LazyTensor* a = found == tensors.end() ? nullptr : &found->second;
    const bool of_qkv = module.matrix.ends_with(".qkv");
    if (a) separate.insert(module.site);
    if (a) fused.insert(of_qkv ? module.matrix : module.site);
    if (module.site.ends_with(".query")) {
      query = a;
    } else if (of_qkv && shared && (a || query)) {
      shared = a && query && distance(*a, *query) == 0;
    }
  }
  return shared ? fused : separate;
}

// A saved embedding or head takes the place of the base's, and may be larger or no longer tied.
void adopt_vocabulary(const NamedLazyTensors& tensors, const AdapterConfig& adapter,
                      ModelConfig& config) {
  const auto saved = [&](std::string_view ours) {
    const auto found = tensors.find(peft_name(vocabulary_module(config.in_adapters(), ours)));
    return found == tensors.end() ? nullptr : &found->second;
  };
  const LazyTensor *tokens = saved("tokens"), *head = saved("head");
  if (!tokens && !head) return;
  ModelSpec& spec = config.spec;
  spec.lora.trains_vocabulary = true;
  spec.vocab = (tokens ? tokens : head)->shape().rows();
  spec.tied_head &= tokens && head ? distance(*tokens, *head) == 0 : adapter.ties_saved_modules;
}

}  // namespace

std::vector<NamedTensor> name_adapter_tensors(const Naming& naming, const ModelSpec& spec,
                                              const ParamTable& table) {
  std::vector<NamedTensor> tensors;
  const auto all_rows = [&](Param param) {
    return std::vector<NamedTensor::Run>{{0, table[param].shape.rows()}};
  };
  for (const Module& module : block_modules(naming, spec)) {
    const bool on_matrix = spec.lora.sites.contains(module.matrix);
    if (!on_matrix && !spec.lora.sites.contains(module.site)) continue;
    const std::string& site = on_matrix ? module.matrix : module.site;
    const Param a = table.find(site + std::string(kLoraA)),
                b = table.find(site + std::string(kLoraB));
    tensors.push_back({peft_name(module.name, kLoraA), a, all_rows(a)});
    tensors.push_back({peft_name(module.name, kLoraB), b, on_matrix ? module.runs : all_rows(b)});
  }
  for (const ExpertsParameter& each : experts_parameters(naming, spec)) {
    if (!spec.lora.sites.contains(each.matrix)) continue;
    // PEFT wraps the module once for each of its parameters, the first innermost.
    const std::string second = each.matrix.substr(0, each.matrix.rfind('.')) + ".down";
    const std::string module =
        each.module +
        (each.matrix != second && spec.lora.sites.contains(second) ? ".base_layer" : "");
    const Param a = table.find(each.matrix + std::string(kLoraA)),
                b = table.find(each.matrix + std::string(kLoraB));
    tensors.push_back({peft_name(module, kLoraA), a, all_rows(a)});
    tensors.push_back({.name = peft_name(module, kLoraB),
                       .param = b,
                       .runs = all_rows(b),
                       .experts = each.experts,
                       .alternates = each.alternates,
                       .experts_vary_fastest = true});
  }
  if (const Param rows = table.find("tokens" + std::string(kTrainableRows)))
    tensors.push_back({peft_rows_name(vocabulary_module(naming, "tokens")), rows, all_rows(rows)});
  if (const Param rows = table.find("head" + std::string(kTrainableRows)))
    tensors.push_back({peft_rows_name("lm_head"), rows, all_rows(rows)});
  if (!spec.lora.trains_vocabulary) return tensors;
  for (const std::string ours : {"tokens", "head"}) {
    const Param param = table.find((spec.tied_head ? "tokens" : ours) + ".weight");
    tensors.push_back({peft_name(vocabulary_module(naming, ours)), param, all_rows(param)});
  }
  // GPT-NeoX's head has had two names. Both are written, and PEFT ignores the one that its model
  // lacks.
  if (const Param head = tensors.back().param; vocabulary_module(naming, "head") != "lm_head")
    tensors.push_back({peft_name("lm_head"), head, all_rows(head)});
  return tensors;
}

Source read_adapter(const AdapterConfig& adapter, Source base) {
  const fs::path folder = adapter.path.parent_path(), file = tensor_file(folder);
  NamedLazyTensors tensors = weights_among(TensorFiles(file).tensors(), file);
  if (base.config.is_tower) respell_towers(tensors, base.config.in_adapters());
  respell(tensors, base.config.in_adapters());

  Source source{.format = "LoRA adapter",
                .folder = folder,
                .config = base.config,
                .arguments = base.arguments,
                .base_folder = base.folder,
                .other_towers = base.other_towers,
                .base_manifest = base.manifest};
  ModelConfig& config = source.config;
  config.spec.lora = adapter.lora;
  config.spec.lora.sites = sites_in(tensors, base.config);
  config.spec.lora.sites.merge(expert_sites_named(adapter.target_parameters, base.config,
                                                  adapter.path.string() + ": target_parameters"));
  if (config.spec.lora.sites.empty()) {
    not_loaded("{} adapts no matrix in the blocks of {}; correct base_model_name_or_path in {}",
               file.string(), adapter.base, adapter.path.string());
  }
  adopt_vocabulary(tensors, adapter, config);
  adopt_trainable_tokens(adapter, config);
  if (config.spec.tied_head && config.spec.lora.tokens) tensors.erase(peft_rows_name("lm_head"));
  validate(config.spec, file.string());
  add_end_tokens(folder, config);

  // Where the matrices are saved whole, the rows become part of them.
  const ModelSpec saved = config.spec;
  if (saved.lora.trains_vocabulary) config.spec.lora.tokens = {};

  source.base_weights = [base = std::move(base)](const ParamTable& wanted) {
    const ParamTable bare = table_of(base.config.spec);
    return carry_over(base.weights(bare), bare, wanted);
  };
  source.weights = [=, base_weights = source.base_weights](const ParamTable& wanted) {
    const ParamTable table = table_of(saved);
    Weights weights = base_weights(table);
    NamedLazyTensors left = tensors;
    std::map<int, LazyTensor> own;
    for (const NamedTensor& layout : name_adapter_tensors(config.in_adapters(), saved, table)) {
      const auto found = left.extract(layout.name);
      if (!found && is_vocabulary(table[layout.param].name)) continue;
      if (!found || found.mapped().shape() != layout.shape(table)) {
        not_loaded("{}: {} is {}, where {} at rank {} needs {}; is that the adapter's base?",
                   file.string(), layout.name, found ? found.mapped().shape().str() : "missing",
                   adapter.base, adapter.lora.rank, layout.shape(table).str());
      }
      own.try_emplace(layout.param.index, table[layout.param].shape)
          .first->second.scatter(from_file(layout, found.mapped()), layout.runs);
    }
    if (!left.empty()) {
      not_loaded(
          "{} holds {}, which is no adapter on a block of {}; merge it with PEFT's "
          "merge_and_unload(), and load the result",
          file.string(), left.begin()->first, adapter.base);
    }
    for (auto& [index, values] : own) weights[index] = std::move(values);
    if (saved.lora.trains_vocabulary) merge_trainable_tokens(saved.lora.tokens, table, weights);
    return carry_over(weights, table, wanted);
  };
  return source;
}

Weights merge_adapters(const ModelConfig& config, const ParamTable& table, Weights weights) {
  const LoraSpec& lora = config.spec.lora;
  const auto of = [&](const std::string& name, std::string_view ending) -> LazyTensor& {
    return weights[table.find(name + std::string(ending)).index];
  };
  std::set<std::string> left = lora.sites;
  for (const Module& module : block_modules(config.in_adapters(), config.spec)) {
    const bool on_matrix = lora.sites.contains(module.matrix);
    const std::string& site = on_matrix ? module.matrix : module.site;
    if (left.erase(site) == 0) continue;
    of(module.matrix, ".weight")
        .add_product(on_matrix ? 0 : module.runs[0].first, of(site, kLoraB), of(site, kLoraA),
                     float(lora.scale()));
  }
  for (const ExpertsParameter& each : experts_parameters(config.in_adapters(), config.spec)) {
    if (!lora.sites.contains(each.matrix)) continue;
    for (Partition expert{0, int(each.experts)}; expert.index < expert.count; ++expert.index) {
      const auto own = [&](std::string_view factor) {
        const LazyTensor& all = of(each.matrix, factor);
        return all.rows(Span{0, all.shape().rows()}.part(expert));
      };
      LazyTensor& weight = of(each.matrix, ".weight");
      weight.add_product(expert.first(weight.shape().rows()), own(kLoraB), own(kLoraA),
                         float(lora.scale()));
    }
  }
  merge_trainable_tokens(lora.tokens, table, weights);
  return carry_over(weights, table, table_of(config.spec.base()));
}

}  // namespace megalith
