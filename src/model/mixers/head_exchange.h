// Context parallelism, by DeepSpeed-Ulysses' method. Outside a token mixer a context rank has some
// of the tokens. Inside it has all the tokens and some of the heads, so the kernels, the masks and
// dropout are those of a single rank, and every rank has the same work whatever the documents are.
#pragma once

#include "model/unit.h"

namespace megalith {

// The columns of a matrix are `sections`, each of which the context ranks divide as tensor ranks
// would divide a weight's rows.
//
// x: [this rank's tokens, all columns]. out: [all tokens, this rank's columns].
void exchange_to_heads(const Pass& pass, std::span<const Section> sections, ConstTensor x,
                       Tensor out);
// The reverse. Where several ranks have the same columns, it sums them.
void exchange_to_tokens(const Pass& pass, std::span<const Section> sections, ConstTensor x,
                        Tensor out);

}  // namespace megalith
