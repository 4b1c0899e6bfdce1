#pragma once

#include "base/error.h"

namespace megalith {

// Inside a catch block: whatever was thrown, as an Error.
Error caught_error();

}  // namespace megalith
