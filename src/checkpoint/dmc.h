// Whether a checkpoint was trained for Dynamic Memory Compression. DMC adds no tensor, so only the
// arguments that Megatron stored can tell. A converted copy has those in a file of its own.
#pragma once

#include "checkpoint/load.h"
#include "config/flags/dmc.h"
#include "model/cache/kv_cache.h"

namespace megalith {

// Decides whether to use DMC, and logs the reason if the checkpoint is Megatron's or a flag
// decides. `name` is the checkpoint as the user named it.
std::optional<Dmc> choose_dmc(const DmcFlags& flags, const Checkpoint& checkpoint,
                              const std::string& name);

bool was_trained_for_dmc(const Checkpoint& checkpoint);  // As its stored arguments show.
// Warns that a command treats a DMC model as a plain one. `consequence` ends the warning.
void warn_of_dmc(const Checkpoint& checkpoint, std::string_view consequence);

// Adds the file from which a copy of a DMC model is known for one.
void add_dmc_file(const Checkpoint& checkpoint, std::map<std::string, std::string>& files);

void report(const Compression& compression);

}  // namespace megalith
