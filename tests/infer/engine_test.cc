// Neither a batch, nor a tight cache, nor a shared prefix, nor the size of a pass changes a
// request's logits or its draws.
#include "infer/engine.h"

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
  std::optional<Ending> ending;
  Sampling sampling = kSampling;
  int64_t top = 0, first_scored = 1;
  Request request;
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
    return {rig_.model, {slots, kPositions, bytes, dmc_, false, /*max_labels=*/7, true}};
  }

  void submit(Engine& engine, Text& text) const {
    Request& request =
        text.request = {{text.ids.begin(), text.ids.begin() + text.prompt}, text.sampling};
    request.top = text.top;
    request.first_scored = text.first_scored;
    request.step = [&](int32_t drawn, ConstTensor logits) {
      text.logits.push_back(rig_.read(logits));
      text.drawn.push_back(drawn);
      if (request.ids.size() == text.ids.size()) return false;
      request.ids.push_back(text.ids[request.ids.size()]);
      return true;
    };
    request.end = [&](Ending ending, const Compression& compression) {
      EXPECT_FALSE(std::exchange(text.ending, ending));
      text.compression = compression;
    };
    engine.submit(request);
  }

  void run(Engine& engine, std::span<Text> texts) const {
    for (Text& text : texts) submit(engine, text);
    while (!engine.is_idle()) engine.step();
  }

  void expect_log_probs(const LogProbs& found, int64_t top, int32_t id) {
    std::vector<float> logits = rig_.read(reference_.logits(0));
    double total = 0;
    for (const float logit : logits) total += std::exp(double(logit));
    EXPECT_NEAR(found.value, logits[id] - std::log(total), 4e-5);
    std::ranges::sort(logits, std::greater());
    ASSERT_EQ(std::ssize(found.top), top);
    EXPECT_NEAR(found.top.back().second, logits[top - 1] - std::log(total), 4e-5);
  }

  void expect_as_alone_and_token_by_token(const Text& text) {
    reference_.cache().rewind(0, 0);
    for (int64_t t = 0; t < text.prompt - 1 + std::ssize(text.logits); ++t) {
      ASSERT_TRUE(reference_.cache().reserve(0, 1));
      const int64_t nth = t + 1 - text.prompt;
      const SamplingInput next{text.sampling, std::span(text.ids).first(t + 1),
                               uniform(draw({.step = uint32_t(nth)}, 0, 0, 0)[0])};
      reference_.run(std::array{DecodeInput{0, next.history.last(1)}}, {&next, 1});
      if (text.top > 0 && t + 1 >= text.first_scored && !text.logits.empty()) {
        expect_log_probs(text.request.log_probs.at(t + 1 - text.first_scored), text.top,
                         nth < 0 ? text.ids[t + 1] : text.drawn[nth]);
      }
      if (nth < 0) continue;
      ASSERT_LT(largest_difference(rig_.read(reference_.logits(0)), text.logits[nth]), 2e-5);
      ASSERT_EQ(reference_.token(0), text.drawn[nth]);
    }
    if (text.ending == Ending::kCancelled) return;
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
  Engine engine(decoder);
  run(engine, texts);
  for (const Text& text : texts) {
    EXPECT_EQ(std::ssize(text.logits), std::ssize(text.ids) - text.prompt + 1);
    expect_as_alone_and_token_by_token(text);
  }
  EXPECT_EQ(engine.throughput().prompt.tokens, 40 + 1 + 70 + 3 + 33);
  EXPECT_EQ(engine.throughput().decoding.tokens, 4 + 8 + 0 + 33 + 2);
  EXPECT_EQ(texts[2].compression.overall() > 1.2, dmc_.has_value());
}

TEST_P(Batching, ATightCacheChangesOnlyTheWork) {
  const KvCache& cache = reference_.cache();
  Decoder decoder = make_decoder(3, cache.blocks_for(dmc_ ? 96 : 128) * cache.block_bytes());
  Engine engine(decoder);
  std::vector texts{make_text(20, 90), make_text(25, 90), make_text(9, 40)};
  run(engine, texts);
  for (const Text& text : texts) {
    EXPECT_EQ(text.ending, Ending::kDone);
    expect_as_alone_and_token_by_token(text);
  }
  EXPECT_GT(engine.throughput().prompt.tokens + engine.throughput().decoding.tokens, 90 + 90 + 40);
}

TEST_P(Batching, ASequenceThatFillsTheCacheIsCutAndTheNextGoesOn) {
  const KvCache& cache = reference_.cache();
  Decoder decoder = make_decoder(2, cache.blocks_for(1) * cache.block_bytes());
  Engine engine(decoder);
  std::vector texts{make_text(20, kPositions), make_text(5, 9)};
  run(engine, texts);
  EXPECT_EQ(texts[0].ending, Ending::kCacheFull);
  // Merged tokens take no room.
  EXPECT_EQ(19 + std::ssize(texts[0].logits) > PagedCache::kPage, dmc_.has_value());
  EXPECT_EQ(texts[1].ending, Ending::kDone);
  for (const Text& text : texts) expect_as_alone_and_token_by_token(text);
}

TEST_P(Batching, TheNextTurnReadsOnlyWhatIsNew) {
  Decoder decoder = make_decoder(1);
  Engine engine(decoder);
  Text longer = make_text(50, 52), first{{longer.ids.begin(), longer.ids.begin() + 40}, 35};
  Text edited = longer;
  edited.ids[34] = edited.ids[34] == 0 ? 1 : 0;
  for (Text* text : {&first, &longer, &edited}) {
    run(engine, {text, 1});
    expect_as_alone_and_token_by_token(*text);
  }
  EXPECT_EQ(engine.throughput().prompt.tokens, 35 + 10 + (dmc_ ? 50 : 16));
}

TEST_P(Batching, ConversationsThatTakeTurnsEachStayInTheCache) {
  Decoder decoder = make_decoder(2);
  Engine engine(decoder);
  std::vector second{make_text(50, 50), make_text(50, 50)}, first = second;
  for (Text& text : first) text.ids.resize(text.prompt = 40);
  for (Text* text : {&first[0], &first[1], &second[1], &second[0]}) {
    run(engine, {text, 1});
    expect_as_alone_and_token_by_token(*text);
  }
  EXPECT_EQ(engine.throughput().prompt.tokens, 2 * 50);
}

TEST_P(Batching, ABiasMovesOnlyItsOwnRequestsDraws) {
  Decoder decoder = make_decoder(2);
  Engine engine(decoder);
  std::vector texts{make_text(5, 9), make_text(5, 9)};
  for (Text& text : texts) submit(engine, text);
  texts[0].request.bias[11] = 100;
  run(engine, {});
  EXPECT_THAT(texts[0].drawn, testing::Each(11));
  expect_as_alone_and_token_by_token(texts[1]);
}

TEST_P(Batching, AGroupReadsAndHoldsTheFullPagesOfItsPromptOnce) {
  Decoder decoder = make_decoder(4);
  Engine engine(decoder);
  std::vector texts{make_text(70, 71), make_text(70, 80), make_text(70, 80), make_text(70, 80)};
  for (Text& text : texts) std::copy_n(texts[0].ids.begin(), 70, text.ids.begin());
  run(engine, texts);
  for (const Text& text : texts) expect_as_alone_and_token_by_token(text);
  EXPECT_EQ(engine.throughput().prompt.tokens, dmc_ ? 4 * 70 : 70 + 3 * 6);
  const KvCache& cache = decoder.cache();
  if (dmc_) return;
  EXPECT_EQ(cache.peak_bytes(), (2 + 4) * cache.blocks_for(1) * cache.block_bytes());
}

TEST_P(Batching, RequestsComeAndGoAtAnyStep) {
  const KvCache& cache = reference_.cache();
  Decoder decoder = make_decoder(3, cache.blocks_for(160) * cache.block_bytes());
  const int64_t blocks = decoder.cache().free_blocks();
  Engine engine(decoder);
  const Text stem = make_text(1, 100);
  std::deque<Text> texts;
  while (texts.size() < 16 || !engine.is_idle()) {
    if (texts.size() < 16 && random_() % 4 == 0) {
      const int64_t prompt = 20 + int64_t(random_() % 70);
      Text& text = texts.emplace_back(make_text(prompt, prompt + int64_t(random_() % 20)));
      std::copy_n(stem.ids.begin(), prompt - random_() % 9, text.ids.begin());
      if (random_() % 2 == 0) text.sampling = {.temperature = 0};
      text.top = int64_t(random_() % 3);
      text.first_scored = 1 + int64_t(random_() % prompt);
      submit(engine, text);
    }
    if (!texts.empty() && random_() % 6 == 0)
      engine.cancel(texts[random_() % texts.size()].request);
    engine.step();
  }
  for (const Text& text : texts) expect_as_alone_and_token_by_token(text);
  EXPECT_GT(std::ranges::count(texts, Ending::kCancelled, &Text::ending), 0);
  EXPECT_GT(std::ranges::count(texts, Ending::kDone, &Text::ending), 4);
  for (int slot = 0; slot < 3; ++slot) decoder.cache().rewind(slot, 0);
  EXPECT_EQ(decoder.cache().free_blocks(), blocks);
}

TEST_P(Batching, ARequestThatIsTooLongEndsAlone) {
  Decoder decoder = make_decoder(2);
  Engine engine(decoder);
  std::vector texts{make_text(5, 9), make_text(kPositions + 1, kPositions + 1), make_text(7, 9)};
  run(engine, texts);
  EXPECT_EQ(texts[1].ending, Ending::kCacheFull);
  for (const int i : {0, 2}) expect_as_alone_and_token_by_token(texts[i]);
}

INSTANTIATE_TEST_SUITE_P(Backends, Batching,
                         testing::Combine(testing::Values("cpu", "strict"), testing::Bool()),
                         [](const auto& test) {
                           return std::get<0>(test.param) + (std::get<1>(test.param) ? "_dmc" : "");
                         });

}  // namespace
}  // namespace megalith
