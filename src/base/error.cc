#include "base/error.h"

namespace megalith {

void throw_error(Status status, std::string_view cause, fmt::string_view format,
                 fmt::format_args args) {
  throw Error(status, cause, fmt::vformat(format, args));
}

void throw_broken_invariant(const char* condition, const char* file, int line) {
  fail("internal error: `{}` does not hold at {}:{}; please report this with your command line",
       condition, file, line);
}

}  // namespace megalith
