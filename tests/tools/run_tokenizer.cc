// Shows what `preprocess` cannot, for comparison with other tokenizers. For each JSON string on
// standard input, prints its ids as a prompt, and the text of those ids. Saves the files in FOLDER.
//
//   run_tokenizer TYPE MODEL FOLDER
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/json.h"
#include "text/tokenizer.h"

int main(int argc, char** argv) try {
  using namespace megalith;
  MEGALITH_CHECK(argc == 4);
  const auto tokenizer = open_tokenizer({.type = argv[1], .model = argv[2]});
  const fs::path folder = argv[3];
  make_folders(folder);
  for (const auto& [name, bytes] : tokenizer->files()) FileWriter(folder / name).write(bytes);

  for (std::string line; std::getline(std::cin, line);) {
    const auto ids = tokenizer->encode_prompt(Json::parse(line).get<std::string>());
    std::cout << dump_json({{"ids", ids}, {"text", tokenizer->decode(ids)}}) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
