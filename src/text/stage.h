// What the stages of a tokenizer.json share: how they are read, and what passes between them.
#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "formats/json.h"

namespace megalith {

struct Piece {
  std::string_view text;
  bool starts_text = false;  // Nothing of the whole text comes before it.

  Piece slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), starts_text && begin == 0};
  }
};

// A piece's text lasts only as long as the call.
using PieceSink = std::function<void(Piece)>;

// The steps of the stage `parent[key]`: none if it is null, and those under `list` if it is a
// Sequence.
std::vector<JsonObject> steps_of(const JsonObject& parent, const std::string& key,
                                 const std::string& list);

// Refuses any other key that is not null: we cannot know what it would do to the ids.
void allow_keys(const JsonObject& object, std::initializer_list<std::string_view> keys);

// Refuses the value of `key`. `supported` lists what would do.
[[noreturn]] void refuse_setting(const JsonObject& object, const std::string& key,
                                 std::string_view supported);

}  // namespace megalith
