// AMX for x86 processors that lack it. Each of its instructions faults there, and a signal handler
// then does what Intel's manual says, so the tests run the program's own machine code.
#pragma once

namespace emulation {

void trap_amx_instructions();

}  // namespace emulation
