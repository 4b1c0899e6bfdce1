// Reads and writes a config.json's settings for rotary positions. transformers 4 keeps them at the
// top level and in rope_scaling. Version 5 keeps them in rope_parameters, which a rope_scaling
// entry replaces.
#pragma once

#include "model/config/config_reader.h"
#include "model/spec.h"

namespace megalith {

// What holds unless rope_parameters or rope_scaling says otherwise.
struct RopeDefaults {
  double base = 10000;
  double fraction = 1;            // The part of each head that is rotated.
  bool yarn_is_longrope = false;  // As in Phi-3's first configs.
};

RotarySpec read_rotary(ConfigReader& keys, const RopeDefaults& fallback, int64_t head_size,
                       int64_t max_positions);

// For families that have settings for each of their layer_types. Their rope_scaling applies only
// to the layers with no window.
void read_rotary_by_layer_type(ConfigReader& keys, double full_base, double sliding_base,
                               ModelSpec& spec);

// The object that holds the settings, or an empty one.
Json rope_settings(ConfigReader& keys);

Json write_rope_scaling(const RotarySpec& rotary);  // In version 4's format, which 5 also reads.
// DeepSeek's scores grow with the logarithm of the rotary scaling's factor. The second function
// returns the settings that give a layer's YaRN and that growth, or null if it has no YaRN.
double latent_query_factor(const Json& settings, const std::string& origin);
Json write_latent_yarn(const AttentionSpec& attention);
// A partial_rotary_factor that truncates to the spec's number of rotary channels.
double rotary_fraction(const ModelSpec& spec);

// Some settings default to what max_position_embeddings implies. This writes them out, so that it
// can change without them.
void pin_rope_settings(Json& config, int64_t max_positions);

}  // namespace megalith
