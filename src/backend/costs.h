#pragma once

#include "backend/ops.h"
#include "base/timeline.h"

namespace megalith {

// An operation's name and the least that it must do: the arithmetic of its matrix products, and
// each tensor read or written once. A product's name has its shape.
Activity activity_of(const Op& op);

}  // namespace megalith
