// Whether a checkpoint was trained for Dynamic Memory Compression. DMC adds no tensor, so only the
// arguments that Megatron stored can tell. Our own checkpoints have those in a file of their own.
#pragma once

#include "checkpoint/load.h"
#include "config/flags/dmc.h"
#include "model/cache/kv_cache.h"

namespace megalith {

// Decides whether to use DMC, and logs the reason if the checkpoint is Megatron's or a flag
// decides. `name` is the checkpoint as the user named it.
std::optional<Dmc> choose_dmc(const DmcFlags& flags, const Checkpoint& checkpoint,
                              const std::string& name);

bool was_trained_for_dmc(const Checkpoint& checkpoint);    // As its stored arguments show.
bool has_had_dmc_stage_one(const Checkpoint& checkpoint);  // And no later stage.
// Its stored settings for DMC, by the names of Megatron's arguments.
std::map<std::string, std::string> dmc_arguments(const Checkpoint& checkpoint);
// Warns that a command treats a DMC model as a plain one. `consequence` ends the warning.
void warn_of_dmc(const Checkpoint& checkpoint, std::string_view consequence);

// Adds the file from which a copy of a DMC model is known for one.
void add_dmc_file(const Checkpoint& checkpoint, std::map<std::string, std::string>& files);

// That file's name and text for a run's checkpoint.
std::pair<std::string, std::string> dmc_file(const DmcRecipe& recipe, int64_t steps_done);

void report(const Compression& compression);

}  // namespace megalith
