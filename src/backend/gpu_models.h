// The figures that NVIDIA publishes for its GPUs.
#pragma once

#include <string_view>

namespace megalith {

struct GpuModel {
  std::string_view name;
  double halves, singles;  // Dense TFLOP/s. FP8 has twice those of 16 bits.
  bool has_fp8;
  double gibibytes;         // As the driver reports them.
  double memory_bandwidth;  // In GB/s, as is the next.
  double link_bandwidth;    // Each way, to another GPU of the node: by NVLink, or else by PCIe.
  double usual_network;     // In Gb/s for each GPU.
};

// The first entry whose name is part of a device's name describes it.
inline constexpr GpuModel kGpuModels[] = {{"H100 PCIe", 756, 51, true, 79.6, 2000, 64, 100},
                                          {"H100 NVL", 835, 60, true, 93.5, 3900, 64, 200},
                                          {"H200 NVL", 835, 60, true, 140.4, 4800, 64, 200},
                                          {"H100", 989, 67, true, 79.6, 3350, 450, 400},
                                          {"H200", 989, 67, true, 140.4, 4800, 450, 400},
                                          {"A100 40GB", 312, 19.5, false, 40, 1555, 300, 200},
                                          {"A100", 312, 19.5, false, 80, 2039, 300, 200},
                                          {"L40S", 362, 91.6, true, 44.9, 864, 32, 50},
                                          {"RTX 4090", 165, 82.6, true, 23.9, 1008, 32, 10}};

}  // namespace megalith
