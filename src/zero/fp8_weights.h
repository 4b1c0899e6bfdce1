// Makes the FP8 weights of --fp8-param-gather from their master weights.
#pragma once

#include "comm/mesh.h"
#include "params/store.h"

namespace megalith {

// Writes this rank's shard of each trained FP8 weight, and all of its scales. The result has the
// bits that casting the 16-bit weight would give. Every replica must call this.
void queue_fp8_weights(const ParamStore& params, const Mesh& mesh);

}  // namespace megalith
