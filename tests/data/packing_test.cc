#include "data/packing.h"

#include <rapidcheck.h>

#include <numeric>
#include <set>

#include "support/helpers.h"

namespace megalith {
namespace {

using Ids = std::vector<int32_t>;
constexpr int32_t kNo = kIgnoredLabel;

struct Served {
  Served(const Dataset& data, int64_t index, int64_t length)
      : tokens(length), labels(length), positions(length), first_key(length), weights(length) {
    data.read(index, {tokens, labels, positions, first_key, weights});
  }

  // The first token of each example.
  std::set<int32_t> members() const {
    std::set<int32_t> firsts;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (positions[i] == 0 && weights[i] > 0) firsts.insert(tokens[i]);
    }
    return firsts;
  }

  Ids tokens, labels, positions, first_key;
  std::vector<float> weights;
};

// Example i is made of the id i.
std::vector<Example> numbered(int count) {
  std::vector<Example> examples;
  examples.reserve(count);
  for (int i = 0; i < count; ++i) examples.push_back({{Ids(4 + i % 9, i), Ids(4 + i % 9, i)}});
  return examples;
}

TEST(Packing, ARowKeepsItsExamplesApart) {
  const PackedExamples packed({{{{5, 6, 7}, {kNo, kNo, 7}}}, {{{1, 2, 3, 4}, {1, kNo, 9, 4}}}}, 8,
                              /*packs=*/true);
  ASSERT_EQ(packed.rows(), 1);
  const Served row(*packed.serve({}), 0, 8);
  EXPECT_THAT(row.tokens, ElementsAre(1, 2, 3, 5, 6, 0, 0, 0));
  EXPECT_THAT(row.labels, ElementsAre(0, 9, 4, 0, 7, 0, 0, 0));
  EXPECT_THAT(row.weights, ElementsAre(0, 1, 1, 0, 1, 0, 0, 0));
  EXPECT_THAT(row.positions, ElementsAre(0, 1, 2, 0, 1, 0, 0, 0));
  EXPECT_THAT(row.first_key, ElementsAre(0, 0, 0, 3, 3, 5, 6, 7));
  EXPECT_THAT(Served(*packed.serve({.on_gpu = true}), 0, 8).first_key,
              ElementsAre(0, 0, 0, 3, 3, 5, 5, 5));
}

TEST(Packing, AFullRowOfIdsNeedsNoMask) {
  const PackedExamples packed({{{Ids(64, 3), Ids(64, 3)}}}, 64, /*packs=*/true);
  const Served row(*packed.serve({}), 0, 64);
  EXPECT_EQ(row.first_key, Ids(64, 0));
  EXPECT_EQ(std::ranges::count(row.weights, 1), 63);
}

TEST(Packing, EverythingFitsOnceAndNoTwoRowsCouldBeOne) {
  EXPECT_TRUE(rc::check([] {
    const auto places = *rc::gen::container<Ids>(rc::gen::inRange(1, 41));
    Ids seen(places.size()), loads;
    for (const Ids& row : pack(places, 40)) {
      int32_t& load = loads.emplace_back();
      for (const int32_t i : row) load += places[i], ++seen[i];
      RC_ASSERT(load <= 40);
    }
    RC_ASSERT(seen == Ids(places.size(), 1));
    std::ranges::sort(loads);
    if (loads.size() > 1) RC_ASSERT(loads[0] + loads[1] > 40);
  }));
}

TEST(Packing, EachEpochDealsEveryExampleOnceAndAnew) {
  const PackedExamples packed(numbered(200), 32, /*packs=*/true);
  const auto data = packed.serve({.batch = 7, .seed = 1});
  const int64_t rows = data->samples_per_epoch();
  EXPECT_EQ(rows % 7, 0);
  std::set<std::set<int32_t>> companies;
  for (int64_t epoch = 0; epoch < 2; ++epoch) {
    Ids seen(200);
    for (int64_t i = 0; i < rows; ++i) {
      const std::set<int32_t> members = Served(*data, epoch * rows + i, 32).members();
      for (const int32_t member : members) ++seen[member];
      companies.insert(members);
    }
    EXPECT_EQ(seen, Ids(200, 1));
  }
  EXPECT_GT(std::ssize(companies), 2 * packed.rows() * 9 / 10);

  const auto row_of = [&](uint32_t seed) {
    return Served(*packed.serve({.batch = 7, .seed = seed}), 3, 32).tokens;
  };
  EXPECT_EQ(row_of(1), Served(*data, 3, 32).tokens);  // Whatever was read before.
  EXPECT_NE(row_of(1), row_of(2));
}

TEST(Packing, WhatIsTooLongIsCutDroppedOrDivided) {
  const Ids ids{1, 2, 3, 4, 5, 6, 7, 8};
  const PackedExamples packed({{{ids, {kNo, kNo, kNo, 4, 5, 6, 7, 8}}},
                               {{ids, {kNo, kNo, kNo, kNo, kNo, 6, 7, 8}}},
                               {{ids, ids}, /*divisible=*/true}},
                              4, /*packs=*/false);
  std::vector<Ids> kept;
  for (const Example& example : packed.examples()) kept.push_back(example.ids);
  EXPECT_THAT(kept, ElementsAre(Ids{1, 2, 3, 4, 5}, Ids{1, 2, 3, 4, 5}, Ids{5, 6, 7, 8}));
}

TEST(Packing, TheLengthHoldsAllButGiants) {
  const auto length_of = [](const Ids& sizes, int64_t context, bool on_gpu = false) {
    ExampleFiles files;
    for (const int32_t size : sizes) files.splits[0].push_back({{Ids(size), Ids(size)}});
    return length_for(files, context, /*packs=*/true, on_gpu);
  };
  Ids sizes(300, 30);
  sizes[7] = 500;
  EXPECT_EQ(length_of(sizes, 100'000), 512);
  EXPECT_EQ(length_of(sizes, 100), 100);
  sizes[7] = 50'000;
  EXPECT_EQ(length_of(sizes, 100'000), 2048);
  EXPECT_EQ(length_of(Ids(10, 1080), 100'000), 1088);
  EXPECT_EQ(length_of(Ids(10, 1080), 100'000, /*on_gpu=*/true), 1152);
  EXPECT_EQ(length_of(Ids(10, 8192), 100'000), 8192);
  EXPECT_EQ(length_of(Ids(90, 41), 100'000), 128);  // Three in a row, where 64 holds one.
}

}  // namespace
}  // namespace megalith
