// libFuzzer's way in. MEGALITH_FUZZ names the target.
#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "fuzz/mutation.h"
#include "fuzz/targets.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t room);

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t room, unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, room);
  std::mt19937 random(seed);
  return megalith::fuzz::with_a_value_replaced({data, size}, random).copy(data, room);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace megalith::fuzz;
  static const char* const name = std::getenv("MEGALITH_FUZZ");
  const Target* target = std::ranges::find(kTargets, name ? name : "", &Target::name);
  MEGALITH_CHECK(target != std::end(kTargets));
  // zstd reserves the window that a frame names, up to 2 GiB, though it touches only what it fills.
  const std::string_view input(data, size);
  if (input.find("\x28\xB5\x2F\xFD") == input.npos) accepts(*target, input);
  return 0;
}
