#include "cli/command.h"
namespace megalith {
std::unique_ptr<Command> make_preprocess_command() { return nullptr; }
}  // namespace megalith
