#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "samebits/export.h"
#include "samebits/tensor.h"

namespace samebits {

// All that a planner knows about a device. Plain data, so plans can be made for hardware that is not present.
struct DeviceFacts {
  std::string name = "cpu";
  int sm = 0;  // compute capability times ten; 0 is the CPU
  int sm_count = 0;
  int64_t shared_bytes = 0;  // the most that one block may ask for
  int64_t l2_bytes = 0;
  double bytes_per_second = 0;  // the memory's nominal rate
  // The CUDA code on offer, written as in TORCH_CUDA_ARCH_LIST: "8.0;9.0+PTX".
  std::string architectures;

  bool is_cuda() const { return sm != 0; }
};

// Read once per device. Throws for a CUDA device in a CPU-only build.
SAMEBITS_API const DeviceFacts& device_facts(Device device);

// Why the kernels cannot run on this device, or an empty string if they can.
SAMEBITS_API std::string why_unsupported(const DeviceFacts& facts);

// This build's CUDA architectures; empty for a CPU-only build.
SAMEBITS_API const char* built_architectures();

// The instruction set that the CPU kernels use: the fastest one present, or the one that SAMEBITS_CPU_ISA names.
SAMEBITS_API const char* cpu_isa_name();

// Every instruction set that they can use on this processor, from the oldest.
SAMEBITS_API std::vector<std::string> cpu_isa_names();

}  // namespace samebits
