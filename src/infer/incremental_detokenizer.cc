#include "infer/incremental_detokenizer.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/strings.h"

namespace megalith {
namespace {

// A token's text depends on the tokens before it. So the last few are decoded with and without it,
// and the difference is taken.
constexpr size_t kRecent = 8;

}  // namespace

std::string detokenize(const Tokenizer* tokenizer, std::span<const int32_t> ids) {
  return tokenizer ? tokenizer->decode(ids) : fmt::format("{}", fmt::join(ids, " "));
}

IncrementalDetokenizer::IncrementalDetokenizer(const Tokenizer* tokenizer,
                                               std::span<const int32_t> before,
                                               std::span<const std::string> stops)
    : tokenizer_(tokenizer),
      stops_(stops),
      recent_(before.end() - std::min(std::ssize(before), ptrdiff_t{kRecent}), before.end()) {
  const std::string text = detokenize(tokenizer, recent_);
  bytes_ = text.substr(whole_characters(text));
}

bool IncrementalDetokenizer::add(int32_t id) {
  const size_t known = detokenize(tokenizer_, recent_).size();
  recent_.push_back(id);
  const std::string text = detokenize(tokenizer_, recent_);
  bytes_ += text.substr(std::min(known, text.size()));
  if (recent_.size() > kRecent && text.size() > known) recent_.erase(recent_.begin());

  whole_ = whole_characters(bytes_);
  const std::string_view unsure = std::string_view(bytes_).substr(sure_, whole_ - sure_);
  size_t found = std::string_view::npos, held = 0;
  for (const std::string& stop : stops_) {
    found = std::min(found, unsure.find(stop));
    held = std::max(held, overlap(unsure, stop));
  }
  if (found == std::string_view::npos) {
    sure_ = whole_ - held;
    return true;
  }
  sure_ = whole_ = sure_ + found;
  return false;
}

}  // namespace megalith
