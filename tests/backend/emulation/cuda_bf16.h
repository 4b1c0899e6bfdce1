#pragma once

#include "tensor/dtype.h"

struct __nv_bfloat16 {
  uint16_t bits;
};
inline float __bfloat162float(__nv_bfloat16 value) { return megalith::from_bf16(value.bits); }
inline __nv_bfloat16 __float2bfloat16_rn(float value) { return {megalith::to_bf16(value)}; }
