#include <rapidcheck.h>

#include <numeric>

#include "data/order/sample_order.h"
#include "data/preprocess.h"
#include "data/sources.h"
#include "data/text_chunker.h"
#include "support/helpers.h"

namespace megalith {
namespace {

using Ids = std::vector<int32_t>;
using Words = std::vector<std::string>;

TEST(SampleOrder, SplitsRoundAsMegatronCoreDoes) {
  EXPECT_THAT(split_bounds({969, 30, 1}, 1500), ElementsAre(0, 1454, 1498, 1500));
  EXPECT_THAT(split_bounds({1, 1, 1}, 10), ElementsAre(0, 3, 7, 10));
  EXPECT_THAT(split_bounds({98, 2, 0}, 25), ElementsAre(0, 24, 25, 25));
}

TEST(SampleOrder, ShufflesAsNumpyDoes) {
  const auto order = megatron_order(Ids(10, 2), {.samples = 1, .sequence_length = 8, .seed = 1234});
  EXPECT_THAT(order.sequences, ElementsAre(7, 2, 9, 1, 0, 8, 4, 5, 6, 3));
}

TEST(SampleOrder, AMostlyUnreadLastEpochIsShuffledApart) {
  const SampleOrder order =
      megatron_order(Ids{5, 3, 9, 4}, {.samples = 7, .sequence_length = 4, .seed = 1234});
  // Megatron's sample index, in the order of its shuffle index 0 2 4 3 1 5 9 8 7 6.
  std::string starts;
  for (const SampleOrder::Start start : order.starts)
    starts += fmt::format("{},{} ", +start.slot, +start.offset);
  EXPECT_THAT(order.sequences, ElementsAre(0, 1, 2, 3, 1, 2, 3, 0));
  EXPECT_EQ(starts, "0,0 2,0 2,8 2,4 0,4 3,3 6,3 5,8 5,4 5,0 ");
}

struct Row {
  Row(const Dataset& data, int64_t index, int64_t length = 4)
      : tokens(length), labels(length), positions(length), first_key(length, -1), weights(length) {
    data.read(index, {tokens, labels, positions, first_key, weights});
  }
  Ids tokens, labels, positions, first_key;
  std::vector<float> weights;
};

std::vector<Ids> tokens_of(const Dataset& data) {
  std::vector<Ids> all(data.size());
  for (int64_t i = 0; i < data.size(); ++i) all[i] = Row(data, i).tokens;
  return all;
}

class Corpora : public testing::Test {
 protected:
  // A pair whose ids count up from `first`.
  std::string pair(const std::string& name, const Ids& lengths, int32_t first = 0) const {
    TokenFileWriter writer(folder / name, context.vocab_size);
    for (const int32_t length : lengths) {
      Ids ids(length);
      std::iota(ids.begin(), ids.end(), first);
      first += length;
      writer.append(ids);
      writer.end_sequence();
      writer.end_document();
    }
    writer.finish();
    writer.publish();
    return folder / name;
  }

  std::vector<Ids> training_tokens(const DataConfig& config, int64_t samples = 20) const {
    return tokens_of(*Corpus(config, context).shuffled(Split::kTrain, samples));
  }
  std::string refusal(const DataConfig& config) const {
    return error_of([&] { return Corpus(config, context); });
  }

  const TempFolder folder;
  DataContext context{.sequence_length = 4, .vocab_size = 10'000, .seed = 1234};
};

TEST_F(Corpora, ASampleCrossesSequences) {
  const Corpus corpus({.paths = {pair("a", {5, 3, 9, 4})}, .split = "1"}, context);
  EXPECT_EQ(corpus.describe(Split::kTrain), "21 tokens in 4 sequences");
  EXPECT_EQ(corpus.samples_per_epoch(Split::kTrain), 5);
  const Row row(*corpus.shuffled(Split::kTrain, 7), 5);
  EXPECT_THAT(row.tokens, ElementsAre(20, 5, 6, 7));
  EXPECT_THAT(row.labels, ElementsAre(5, 6, 7, 8));
  EXPECT_THAT(row.positions, ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(row.first_key, ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(row.weights, ElementsAre(1, 1, 1, 1));
}

TEST_F(Corpora, InOrderPredictsEachTokenOnce) {
  EXPECT_TRUE(rc::check([&] {
    Words paths;
    int32_t total = 0;
    for (const char* name : {"a", "b"}) {
      Ids lengths = *rc::gen::container<Ids>(rc::gen::inRange(0, 12));
      lengths.push_back(2);
      paths.push_back(pair(name, lengths, total));
      total += std::accumulate(lengths.begin(), lengths.end(), 0);
    }
    context.sequence_length = *rc::gen::inRange(1, 20);
    const auto data = Corpus({.paths = paths, .split = "1,0,0"}, context).in_order(Split::kTrain);
    int32_t next = 1;
    for (int64_t i = 0; i < data->size(); ++i) {
      const Row row(*data, i, context.sequence_length);
      RC_ASSERT(row.weights[0] == 1);
      for (int64_t t = 0; t < context.sequence_length; ++t) {
        if (row.weights[t] == 0) continue;
        RC_ASSERT(row.tokens[t] == next - 1 && row.labels[t] == next);
        ++next;
      }
    }
    RC_ASSERT(next == total);
  }));
}

TEST_F(Corpora, BlendsServeAsManyAsAreAskedFor) {
  const std::string a = pair("a", {41}), b = pair("b", {13}, 1000);
  const auto from_b = [&](const Words& paths) {
    const auto samples = training_tokens({.train_paths = paths}, 52);
    EXPECT_EQ(samples.size(), 52);
    return std::ranges::count_if(samples, [](const Ids& ids) { return ids[0] >= 1000; });
  };
  EXPECT_EQ(from_b({a, b}), 12);
  EXPECT_EQ(from_b({"1", a, "3", b}), 39);
  EXPECT_EQ(from_b({"1 " + a + "  3 " + b}), 39);
  EXPECT_EQ(from_b({"1", a, "0", b}), 0);
}

TEST_F(Corpora, SmallSplitsRepeatAndEmptyOnesAreNamed) {
  const std::string a = pair("a", {9, 3});
  const Corpus corpus({.paths = {a}, .split = "50,49,1"}, context);
  EXPECT_EQ(corpus.samples_per_epoch(Split::kValid), 1);
  EXPECT_THAT(Row(*corpus.shuffled(Split::kValid, 1), 0).tokens, ElementsAre(9, 10, 11, 9));
  EXPECT_EQ(corpus.samples_per_epoch(Split::kTest), 0);
  EXPECT_THAT(error_of([&] { corpus.shuffled(Split::kTest, 1); }),
              AllOf(HasSubstr("no test data"), HasSubstr("0 of 2 sequences")));
  EXPECT_THAT(error_of([&] { corpus.shuffled(Split::kTrain, int64_t{1} << 53); }),
              HasSubstr("ask for fewer"));
  const Corpus blend({.paths = {"1", a, "1", pair("b", Ids(100, 9))}, .split = "9,1"}, context);
  EXPECT_EQ(blend.describe(Split::kValid), "90 tokens in 10 sequences");
}

TEST_F(Corpora, APairGoesByManyNames) {
  const std::string prefix = pair("p_text_document", {30, 20});
  for (const std::string& path : Words{prefix + ".bin", prefix + ".idx", folder / "p"}) {
    EXPECT_FALSE(needs_tokenizer({.paths = {path}}));
    EXPECT_EQ(training_tokens({.paths = {path}}), training_tokens({.paths = {prefix}}));
  }
  EXPECT_THAT(refusal({.paths = {folder.path()}}),
              AllOf(HasSubstr("is a folder"), HasSubstr(prefix)));
  EXPECT_THAT(refusal({.paths = {folder / "q"}}), HasSubstr("does not exist"));
  fs::remove(prefix + ".idx");
  EXPECT_THAT(refusal({.paths = {prefix}}), HasSubstr(".idx is missing"));
}

TEST_F(Corpora, BadFlagsAreNamed) {
  const std::string a = pair("a", {9});
  EXPECT_THAT(refusal({}), HasSubstr("no data was named"));
  EXPECT_THAT(refusal({.paths = {a}, .mock = true}), HasSubstr("--mock-data and --data-path"));
  EXPECT_THAT(refusal({.paths = {a}, .valid_paths = {a}}), HasSubstr("and --valid-data-path"));
  EXPECT_THAT(refusal({.split = "9,1", .train_paths = {a}}), HasSubstr("drop --split"));
  for (const char* split : {"0,0", "1,2,3,4", "9,-1", "most"}) {
    EXPECT_THAT(refusal({.paths = {a}, .split = split}), HasSubstr("write it like 98,2,0"));
  }
  EXPECT_THAT(refusal({.paths = {"0.5", a, a}}), HasSubstr("before every path"));
  EXPECT_THAT(refusal({.paths = {"0", a}}), HasSubstr("sum to 0"));
  context.vocab_size = 8;
  EXPECT_THAT(refusal({.paths = {a}}), HasSubstr("holds the id 8"));
}

TEST_F(Corpora, TextGivesTheSamplesOfPreprocess) {
  const auto tokenizer = open_tokenizer({.type = "bytes"});
  const std::string path = folder.write("in/book.txt", std::string(300, 'a') + "the end");
  EXPECT_TRUE(needs_tokenizer({.valid_paths = {"1", path}}));
  EXPECT_THAT(refusal({.paths = {path}}), HasSubstr("no tokenizer"));

  context.tokenizer = tokenizer.get();
  preprocess({.inputs = {path}, .append_eod = true}, *tokenizer, folder / "p")
      .writers.front()
      .publish();
  const auto expected = training_tokens({.paths = {folder / "p"}});
  EXPECT_EQ(training_tokens({.paths = {path}}), expected);

  const DataConfig cached{.paths = {path}, .cache_folder = folder / "cache"};
  EXPECT_EQ(training_tokens(cached), expected);
  for (const fs::path& file : fs::directory_iterator(folder / "cache")) {
    if (file.extension() == ".bin") FileWriter(file).write(std::string(2 * 308, '\0'));
  }
  EXPECT_EQ(training_tokens(cached), expected);
  folder.write("in/book.txt", std::string(307, 'b'));
  EXPECT_THAT(training_tokens(cached)[0], testing::Contains('b'));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder / "in"), {}), 1);
}

TEST_F(Corpora, MockDataDependsOnSeedSplitAndIndexAlone) {
  const auto ids = [&](Split split, int64_t size, int64_t index) {
    return Row(*Corpus({.mock = true}, context).shuffled(split, size), index, 1000).tokens;
  };
  context.sequence_length = 1000;
  const Ids first = ids(Split::kTrain, 10, 3);
  EXPECT_EQ(first, ids(Split::kTrain, int64_t{1} << 50, 3));
  EXPECT_NE(first, ids(Split::kTrain, 10, 4));
  EXPECT_NE(first, ids(Split::kTest, 10, 3));
  ++context.seed;
  EXPECT_NE(first, ids(Split::kTrain, 10, 3));
  int steps = 0;
  for (size_t i = 1; i < first.size(); ++i) steps += first[i] == first[i - 1] + 1;
  EXPECT_NEAR(steps, 937, 40);
  EXPECT_LT(std::ranges::max(first), context.vocab_size);
}

// Has the habits that make cutting hard: it adds a space at the start, a word takes the space
// before it, a full stop takes the line ends after it, and other white space clumps.
class FussyTokenizer final : public Tokenizer {
 public:
  void encode(std::string_view raw, Ids& ids) const override {
    const std::string text = fmt::format(" {}", raw);
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      const bool word = text[begin] == 'a' || text.compare(begin, 2, " a") == 0;
      const char* rest = word ? "a" : text[begin] == '.' ? "\n" : " \n";
      end = std::min(text.size(), text.find_first_not_of(rest, begin + 1));
      ids.push_back(int32_t(std::hash<std::string>()(text.substr(begin, end - begin))));
    }
  }
  std::string decode(std::span<const int32_t>) const override { return {}; }
  int64_t vocab_size() const override { return INT32_MAX; }
  std::optional<int32_t> end_of_document() const override { return {}; }
  std::string describe() const override { return "fussy"; }
  std::map<std::string, std::string> files() const override { return {}; }
};

TEST(TextChunker, PiecesGiveTheIdsOfTheWhole) {
  EXPECT_TRUE(rc::check([] {
    const auto store_values = rc::gen::resize(100, rc::gen::inRange(0, 5));
    std::string text;
    for (const int i : *rc::gen::container<Ids>(3000, store_values)) text += "aa. \n"[i];
    const FussyTokenizer tokenizer;
    Ids whole, pieced;
    tokenizer.encode(text, whole);

    TextChunker cutter(tokenizer, "text", 512);
    int cuts = 0;
    const size_t step = *rc::gen::inRange(1, 2000);
    for (size_t at = 0; at < text.size(); at += step) {
      cutter.append(text.substr(at, step));
      for (; const auto piece = cutter.cut(); ++cuts) encode_piece(tokenizer, *piece, pieced);
    }
    encode_piece(tokenizer, cutter.finish(), pieced);
    RC_ASSERT(cuts > 3 && pieced == whole);
  }));
}

}  // namespace
}  // namespace megalith
