// The most working memory that attention takes on any GPU, known with no card and no cuDNN.
#pragma once

#include "backend/ops.h"

namespace megalith {

// A training step's backward passes decide it. tests/e2e/test_cudnn.py holds these bounds against
// the real library's answers.
struct AttentionMemory {
  int64_t tiles = 0;       // With our own kernels.
  int64_t any_order = 0;   // With cuDNN wherever it can, summing in any order.
  int64_t repeatable = 0;  // The same, if it may keep a whole matrix of scores in order to repeat.

  void cover(const op::AttentionBackward& op);
};

}  // namespace megalith
