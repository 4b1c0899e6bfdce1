// Neither a batch, nor a tight cache, nor the size of a pass changes a sequence's logits or
// its draws.
#include "infer/batcher.h"

#include <random>

#include "checkpoint/load.h"
#include "support/models.h"

namespace megalith {
namespace {

constexpr int64_t kPositions = 150;
constexpr Sampling kSampling{.repetition_penalty = 1.5, .top_k = 4, .top_p = 0.9};
using Logits = std::vector<std::vector<float>>;  // After each new token.

struct Text {
  std::vector<int32_t> ids;
  int64_t prompt;  // The rest is fed as if it had been drawn.
  Logits logits;
  std::vector<int32_t> drawn;
  Compression compression;
  bool cut_short = false;
};

class Batching : public testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  Batching() { checkpoint_.load_weights(rig_.model); }

  Text make_text(int64_t prompt, int64_t length) {
    Text text{std::vector<int32_t>(length), prompt};
    for (int32_t& id : text.ids) id = int32_t(random_() % rig_.model.spec().vocab);
    return text;
  }

  Decoder make_decoder(int64_t slots, std::optional<int64_t> bytes = {}) const {
    return {rig_.model, {slots, kPositions, bytes, dmc_}};
  }

  void run(Batcher& batcher, std::span<Text> texts) const {
    std::deque<Sequence> sequences;
    std::vector<Sequence*> all;
    for (Text& text : texts) {
      Sequence& sequence = *all.emplace_back(&sequences.emplace_back());
      sequence.ids.assign(text.ids.begin(), text.ids.begin() + text.prompt);
      sequence.step = [&](int32_t drawn, ConstTensor logits) {
        text.logits.push_back(rig_.read(logits));
        text.drawn.push_back(drawn);
        if (sequence.ids.size() == text.ids.size()) return false;
        sequence.ids.push_back(text.ids[sequence.ids.size()]);
        return true;
      };
      sequence.end = [&](const Compression& compression, bool cut_short) {
        text.compression = compression;
        text.cut_short = cut_short;
      };
    }
    batcher.run(all);
  }

  void expect_as_alone_and_token_by_token(const Text& text) {
    reference_.cache().rewind(0, 0);
    for (int64_t t = 0; t < text.prompt - 1 + std::ssize(text.logits); ++t) {
      ASSERT_TRUE(reference_.cache().reserve(0, 1));
      const int64_t nth = t + 1 - text.prompt;
      const SamplingInput next{std::span(text.ids).first(t + 1),
                               uniform(draw({.step = uint32_t(nth)}, 0, 0, 0)[0])};
      reference_.run(std::array{DecodeInput{0, next.history.last(1)}}, kSampling, {&next, 1});
      if (nth < 0) continue;
      ASSERT_LT(largest_difference(rig_.read(reference_.logits(0)), text.logits[nth]), 2e-5);
      ASSERT_EQ(reference_.token(0), text.drawn[nth]);
    }
    EXPECT_EQ(text.compression.entries, reference_.cache().compression(0).entries);
  }

  const Checkpoint checkpoint_{golden_folder("llama3")};
  const std::optional<Dmc> dmc_ =
      std::get<1>(GetParam()) ? std::optional(Dmc{.offset = 0, .window = 3}) : std::nullopt;
  ModelRig rig_{std::get<0>(GetParam()), checkpoint_.config().spec, {.positions = kPositions}};
  Decoder reference_ = make_decoder(1);
  std::mt19937 random_{1};
};

TEST_P(Batching, ABatchRefillsAndReusesItsPages) {
  std::vector texts{make_text(40, 44), make_text(1, 9), make_text(70, 70), make_text(3, 36),
                    make_text(33, 35)};
  Decoder decoder = make_decoder(2);
  Batcher batcher(decoder, kSampling);
  run(batcher, texts);
  for (const Text& text : texts) {
    EXPECT_EQ(std::ssize(text.logits), std::ssize(text.ids) - text.prompt + 1);
    expect_as_alone_and_token_by_token(text);
  }
  EXPECT_EQ(batcher.throughput().prompt.tokens, 40 + 1 + 70 + 3 + 33);
  EXPECT_EQ(batcher.throughput().decoding.tokens, 4 + 8 + 0 + 33 + 2);
  EXPECT_EQ(texts[2].compression.overall() > 1.2, dmc_.has_value());
}

TEST_P(Batching, ATightCacheChangesOnlyTheWork) {
  const KvCache& cache = reference_.cache();
  Decoder decoder = make_decoder(3, cache.blocks_for(dmc_ ? 96 : 128) * cache.block_bytes());
  Batcher batcher(decoder, kSampling);
  std::vector texts{make_text(20, 90), make_text(25, 90), make_text(9, 40)};
  run(batcher, texts);
  for (const Text& text : texts) {
    EXPECT_FALSE(text.cut_short);
    expect_as_alone_and_token_by_token(text);
  }
  EXPECT_GT(batcher.throughput().prompt.tokens + batcher.throughput().decoding.tokens,
            90 + 90 + 40);
}

TEST_P(Batching, ASequenceThatFillsTheCacheIsCutAndTheNextGoesOn) {
  const KvCache& cache = reference_.cache();
  Decoder decoder = make_decoder(2, cache.blocks_for(1) * cache.block_bytes());
  Batcher batcher(decoder, kSampling);
  std::vector texts{make_text(20, kPositions), make_text(5, 9)};
  run(batcher, texts);
  EXPECT_TRUE(texts[0].cut_short);
  // Merged tokens take no room.
  EXPECT_EQ(19 + std::ssize(texts[0].logits) > PagedCache::kPage, dmc_.has_value());
  EXPECT_FALSE(texts[1].cut_short);
  for (const Text& text : texts) expect_as_alone_and_token_by_token(text);
}

TEST_P(Batching, TheNextTurnReadsOnlyWhatIsNew) {
  Decoder decoder = make_decoder(1);
  Batcher batcher(decoder, kSampling);
  Text longer = make_text(50, 52), first{{longer.ids.begin(), longer.ids.begin() + 40}, 35};
  Text edited = longer;
  edited.ids[34] = edited.ids[34] == 0 ? 1 : 0;
  for (Text* text : {&first, &longer, &edited}) {
    run(batcher, {text, 1});
    expect_as_alone_and_token_by_token(*text);
  }
  EXPECT_EQ(batcher.throughput().prompt.tokens, 35 + 10 + (dmc_ ? 50 : 16));
}

INSTANTIATE_TEST_SUITE_P(Backends, Batching,
                         testing::Combine(testing::Values("cpu", "strict"), testing::Bool()),
                         [](const auto& test) {
                           return std::get<0>(test.param) + (std::get<1>(test.param) ? "_dmc" : "");
                         });

}  // namespace
}  // namespace megalith
