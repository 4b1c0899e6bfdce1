// Prints what a Corpus serves, for comparison with other trainers: a line of ids for each sample.
//
//   print_samples SEQUENCE_LENGTH SEED SPLIT(0-2) SAMPLES [--split S] [--data-path PATH...] ...
#include <cstdio>
#include <map>

#include "base/error.h"
#include "data/sources.h"

int main(int argc, char** argv) try {
  using namespace megalith;
  MEGALITH_CHECK(argc > 5);
  std::map<std::string, std::vector<std::string>> flags;
  std::string flag;
  for (const std::string word : std::span(argv + 5, argv + argc)) {
    if (word.starts_with("--")) {
      flag = word;
    } else {
      flags[flag].push_back(word);
    }
  }
  const int64_t length = std::stoll(argv[1]);
  const Corpus corpus(
      {.paths = flags["--data-path"],
       .split = flags.contains("--split") ? flags["--split"].at(0) : "",
       .train_paths = flags["--train-data-path"],
       .valid_paths = flags["--valid-data-path"],
       .test_paths = flags["--test-data-path"]},
      {.sequence_length = length, .vocab_size = INT32_MAX, .seed = uint32_t(std::stoul(argv[2]))});
  const auto data = corpus.shuffled(Split(std::stoi(argv[3])), std::stoll(argv[4]));

  std::vector<int32_t> tokens(length), labels(length), unused(length);
  std::vector<float> weights(length);
  for (int64_t i = 0; i < data->size(); ++i) {
    data->read(i, {tokens, labels, unused, unused, weights});
    for (const int32_t id : tokens) std::printf("%d ", id);
    std::printf("%d\n", labels.back());
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
