#pragma once

#include "tensor/dtype.h"

struct __half {
  uint16_t bits;
};
inline float __half2float(__half value) { return megalith::from_f16(value.bits); }
inline __half __float2half_rn(float value) { return {megalith::to_f16(value)}; }
