// A Hugging Face folder's config.json and tensors: what is read, written and refused.
#include <nlohmann/json.hpp>
#include <numeric>

#include "checkpoint/load.h"
#include "io/json.h"
#include "support/models.h"

namespace megalith {
namespace {

// A golden's config, with the keys of `changes` replaced and the keys `removed` taken out.
ModelConfig edited(const std::string& variant, std::string_view changes = "{}",
                   const Values& removed = {}) {
  Json json = read_json(golden_folder(variant) / "config.json");
  json.update(parse_json(changes, "changes"));
  for (const std::string& key : removed) json.erase(key);
  return parse_model_config(dump_json(json), "config.json");
}

TEST(ConfigJson, EachFamilyIsWrittenAsItself) {
  for (const ModelConfig& read :
       {edited("gpt2", R"({"embd_pdrop": 0.1, "resid_pdrop": 0.2, "attn_pdrop": 0.3})"),
        edited("neox_parallel", R"({"hidden_dropout": 0.1, "attention_dropout": 0.2})"),
        edited("neox_sequential"), edited("llama3"), edited("llama_biased", "{}", {"pad_token_id"}),
        edited("mistral"), edited("qwen2", R"({"max_window_layers": 1})", {"layer_types"}),
        edited("qwen3")}) {
    SCOPED_TRACE(read.text);
    const ModelConfig made = make_model_config(read.spec, read.dropout, 7);
    const ModelConfig again = parse_model_config(saved_config_text(made, DType::kF32), "saved");
    EXPECT_EQ(again.family, read.family);
    EXPECT_TRUE(again.spec == read.spec);
    EXPECT_EQ(again.dropout.embedding, read.dropout.embedding);
    EXPECT_EQ(again.dropout.hidden, read.dropout.hidden);
    EXPECT_EQ(again.dropout.attention, read.dropout.attention);
    EXPECT_THAT(again.end_tokens, ElementsAre(7));
    EXPECT_THAT(again.without_effect, ElementsAre());
  }
}

TEST(ConfigJson, EveryRotaryShareSurvivesRounding) {
  ModelSpec spec = edited("mistral").spec;  // No class of that kin turns part of a head.
  for (int64_t channels = 2; channels < 98; channels += 2) {
    for (LayerSpec& layer : spec.blocks) {
      layer.attention.heads.size = 98;
      layer.attention.rotary = RotarySpec{.channels = channels};
    }
    const ModelConfig made = make_model_config(spec, {}, std::nullopt);
    EXPECT_EQ(made.family, "megalith");
    EXPECT_TRUE(parse_model_config(made.text, "saved").spec == spec) << channels;
  }
}

TEST(ConfigJson, UnknownKeysAreListedAndCarriedOver) {
  const ModelConfig config = edited("qwen3", R"({"my_note": [1], "eos_token_id": [3, 4]})");
  EXPECT_THAT(config.without_effect, ElementsAre("my_note"));
  EXPECT_THAT(config.end_tokens, ElementsAre(3, 4));
  EXPECT_THAT(saved_config_text(config, DType::kBF16),
              AllOf(HasSubstr("my_note"), HasSubstr(R"("dtype": "bfloat16")")));
}

std::vector<int64_t> windows_of(const ModelSpec& spec) {
  std::vector<int64_t> windows;
  windows.reserve(spec.blocks.size());
  for (const LayerSpec& layer : spec.blocks) windows.push_back(layer.attention.window);
  return windows;
}

TEST(ConfigJson, GapsAreFilledAsTransformersFillsThem) {
  const ModelSpec mistral =
      edited("mistral", "{}", {"sliding_window", "max_position_embeddings"}).spec;
  EXPECT_THAT(windows_of(mistral), ElementsAre(4096, 4096));
  EXPECT_EQ(mistral.max_positions, 131072);
  EXPECT_THAT(windows_of(edited("mistral", R"({"sliding_window": null})").spec), ElementsAre(0, 0));
  EXPECT_EQ(edited("mistral", R"({"num_key_value_heads": null})").spec.heads().kv, 3);
  EXPECT_EQ(edited("qwen2", "{}", {"max_position_embeddings"}).spec.max_positions, 32768);

  const ModelSpec llama = edited("llama3", R"({"pad_token_id": -1})").spec;
  EXPECT_EQ(llama.padding_token, llama.vocab - 1);
  EXPECT_EQ(edited("gpt2", R"({"pad_token_id": 2})").spec.padding_token, std::nullopt);

  const ModelConfig both = edited("llama3", R"({"rope_scaling": {"type": "linear", "factor": 2}})");
  EXPECT_TRUE(both.spec.first_rotary() ==
              (RotarySpec{.channels = llama.heads().size, .factor = 2}));
  EXPECT_THAT(both.without_effect, testing::Contains("rope_parameters"));
}

TEST(ConfigJson, OtherMathsIsRefusedByName) {
  const std::array<const char*, 3> cases[] = {
      {"gpt2", R"({"model_type": "bert"})", "bert"},
      {"gpt2", R"({"activation_function": "relu"})", "activation_function"},
      {"gpt2", R"({"scale_attn_weights": false})", "scale_attn_weights"},
      {"gpt2", R"({"scale_attn_by_inverse_layer_idx": true})", "scale_attn_by_inverse_layer_idx"},
      {"gpt2", R"({"n_head": 0})", "n_head"},
      {"gpt2", R"({"n_embd": "wide"})", "n_embd"},
      {"gpt2", R"({"attn_pdrop": 1})", "attn_pdrop"},
      {"neox_parallel", R"({"rope_parameters": {"partial_rotary_factor": 0.01}})", "in pairs"},
      {"llama3", R"({"rope_parameters": {"rope_type": "dynamic", "factor": 4}})", "dynamic"},
      {"llama3",
       R"({"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 1,
           "high_freq_factor": 4, "original_max_position_embeddings": 0}})",
       "must be positive"},
      {"llama3", R"({"hidden_act": "gelu"})", "hidden_act"},
      {"llama3", R"({"num_key_value_heads": 4})", "do not divide"},
      {"llama3", R"({"num_hidden_layers": 1000000000000})", "number of layers"},
      {"llama3", R"({"pad_token_id": 100000})", "pad_token_id"},
      {"llama3", R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {"llama3", R"({"model_type": "megalith", "position_embedding_type": "alibi"})", "alibi"},
      {"qwen2", R"({"layer_types": ["sliding_attention"]})", "list them all"},
      {"qwen2", R"({"layer_types": ["linear_attention", "full_attention"]})", "layer_types"}};
  for (const auto& c : cases) {
    EXPECT_THAT(error_of([&] { edited(c[0], c[1]); }),
                AllOf(HasSubstr("config.json"), HasSubstr(c[2])));
  }
}

// A copy of the GPT-2 golden, whose tensors a test may edit before it is written.
class EditedWeights : public testing::Test {
 protected:
  static constexpr const char* kEmbedding = "transformer.wte.weight";
  static constexpr const char* kMatrix = "transformer.h.1.mlp.c_fc.weight";

  void write(int64_t shard_bytes = 1 << 30) const {
    std::vector<TensorHeading> list;
    list.reserve(tensors_.size());
    for (const auto& [name, tensor] : tensors_) list.push_back({name, DType::kF32, tensor.shape});
    const TensorFilesPlan plan = plan_tensor_files("model", list, shard_bytes);
    auto next = tensors_.begin();
    for (auto [name, bytes, count] : plan.files) {
      for (; count > 0; --count) bytes += (next++)->second.bytes;
      folder_.write(name, bytes);
    }
    folder_.write(plan.index_name, plan.index);
    folder_.write("config.json", edited("gpt2").text);
  }

  void expect_golden_loads() const {
    const Checkpoint checkpoint(folder_.path());
    ModelRig rig("strict", checkpoint.config().spec, {});
    checkpoint.load_weights(rig.model);
    // This model is not trainable, so its own table names no tensor.
    const ModelSpec& spec = rig.model.spec();
    std::map<std::string, std::string> loaded;
    for (const NamedTensor& layout : name_tensors({"gpt2"}, spec, table_of(spec))) {
      loaded[layout.name] = gathered_bytes(rig.model.params(), layout, Role::kWeight);
    }
    for (const auto& [name, tensor] : golden_.tensors()) {
      EXPECT_TRUE(loaded.at(name) == tensor.bytes) << name;
    }
  }
  std::string refusal() const {
    return error_of([&] { expect_golden_loads(); });
  }

  const TempFolder folder_;
  const TensorFiles golden_{golden_folder("gpt2") / "model.safetensors"};
  std::map<std::string, StoredTensor> tensors_ = golden_.tensors();
};

TEST_F(EditedWeights, LoadFromShardsAndNameAMissingOne) {
  write(/*shard_bytes=*/5000);
  const Json index = read_json(folder_ / "model.safetensors.index.json");
  const std::string shard = index["weight_map"][kEmbedding];
  ASSERT_NE(index["weight_map"][kMatrix], shard);
  expect_golden_loads();
  fs::remove(folder_ / shard);
  EXPECT_THAT(refusal(), HasSubstr(shard));
}

TEST_F(EditedWeights, LoadWithoutTheOuterPrefixAndWithOldMasks) {
  tensors_ = {{"h.0.attn.bias", tensors_[kMatrix]}};
  for (const auto& [name, tensor] : golden_.tensors()) {
    tensors_[name.substr(name.find('.') + 1)] = tensor;
  }
  write();
  expect_golden_loads();
}

TEST_F(EditedWeights, TiedHeadMayRepeatOrReplaceTheEmbeddingButNotDiffer) {
  const StoredTensor embedding = tensors_["lm_head.weight"] = tensors_[kEmbedding];
  write();
  expect_golden_loads();

  const std::string zeros(embedding.bytes.size(), '\0');
  tensors_[kEmbedding].bytes = zeros;
  write();
  EXPECT_THAT(refusal(), HasSubstr("tie_word_embeddings"));

  tensors_.erase(kEmbedding);
  write();
  expect_golden_loads();
}

TEST_F(EditedWeights, MissingTensorIsNamed) {
  tensors_.erase(kMatrix);
  write();
  EXPECT_THAT(refusal(), AllOf(HasSubstr("has no tensor"), HasSubstr(kMatrix)));
}

TEST_F(EditedWeights, ExtraTensorIsNamed) {
  tensors_["transformer.h.2.mlp.c_fc.weight"] = tensors_[kMatrix];
  write();
  EXPECT_THAT(refusal(), AllOf(HasSubstr("no place"), HasSubstr("h.2.mlp.c_fc.weight")));
}

TEST_F(EditedWeights, MisshapenTensorIsNamedWithBothShapes) {
  std::ranges::reverse(tensors_[kMatrix].shape);
  write();
  EXPECT_THAT(refusal(), AllOf(HasSubstr(kMatrix), HasSubstr("[11, 18]"), HasSubstr("[18, 11]")));
}

TEST_F(EditedWeights, TruncatedFileIsNamed) {
  write();
  const fs::path file = folder_ / "model-00001-of-00001.safetensors";
  for (const uintmax_t size :
       {fs::file_size(file) - 1, uintmax_t{100}, uintmax_t{8}, uintmax_t{}}) {
    fs::resize_file(file, size);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(file), HasSubstr("download it again"))) << size;
  }
}

// A piece is 2^20 elements.
TEST(Transfer, MatrixLargerThanAPieceGoesBothWaysInEitherLayout) {
  constexpr int64_t kRows = 1031, kColumns = 1021, kSize = kRows * kColumns;
  std::vector<uint16_t> bits(kSize);
  std::iota(bits.begin(), bits.end(), 0);
  const TempFolder folder;
  const auto file = std::make_shared<MappedFile>(folder.write("matrix", as_chars(std::span(bits))));
  const auto stored = [&](int64_t rows, int64_t columns) {
    return LazyTensor(
        {.type = DType::kBF16, .shape = {rows, columns}, .bytes = file->bytes(), .file = file}, "");
  };

  StrictBackend backend;
  Workspace workspace(backend, {.state = 3 << 20, .scratch = 8 << 20, .host = 12 << 20}, "");
  ParamTable table({}, {});
  table.begin_unit();
  const Param matrix = table.add(
      {.shape = {kRows, kColumns}, .type = DType::kBF16, .optimizer = Optimizer::kFrozen});
  table.pack();
  const ParamStore params(table, workspace);
  const TensorShardLoader loader(params);
  const NamedTensor plain{.param = matrix, .runs = {{0, kRows}}};
  const NamedTensor transposed{.param = matrix, .runs = {{0, kRows}}, .transposed = true};
  const auto gatherer = [&](const NamedTensor& layout) {
    return gathered_bytes(params, layout, Role::kWeight);
  };

  loader(stored(kRows, kColumns), matrix, Role::kWeight);
  EXPECT_TRUE(gatherer(plain) == file->bytes());

  loader(stored(kColumns, kRows).transposed(), matrix, Role::kWeight);
  EXPECT_TRUE(gatherer(transposed) == file->bytes());
  for (int64_t i = 0; i < kSize; ++i) bits[i] = uint16_t(i % kColumns * kRows + i / kColumns);
  EXPECT_TRUE(gatherer(plain) == as_chars(std::span(bits)));
}

}  // namespace
}  // namespace megalith
