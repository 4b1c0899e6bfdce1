#pragma once

#include "text/side_files.h"
#include "text/tokenizer.h"

namespace megalith {

// `model` is the content of a SentencePiece file, which `origin` names.
std::unique_ptr<Tokenizer> make_sentencepiece_tokenizer(const std::string& model,
                                                        const std::string& origin,
                                                        const SideFiles& side);

}  // namespace megalith
