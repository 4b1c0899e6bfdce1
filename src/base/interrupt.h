// Ctrl-C and SIGTERM as a request to stop at the next safe point.
#pragma once

namespace megalith {

// From here on SIGINT, SIGTERM and SIGHUP are noted and announced. A second Ctrl-C ends the
// process at once.
void catch_interrupts();

// The signal that arrived, or 0.
int interrupt_signal();

}  // namespace megalith
