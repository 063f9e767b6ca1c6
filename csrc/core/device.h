// Which code runs on a device.
#pragma once

#include <string>

#include "core/backends.h"
#include "samebits/device.h"

namespace samebits {

inline constexpr bool kBuiltWithCuda = SAMEBITS_WITH_CUDA;
inline constexpr bool kBuiltForX86 = SAMEBITS_FOR_X86;

// The built code that the driver picks for a device.
struct DeviceCode {
  int sm = 0;              // what it was compiled for; 0 if nothing fits
  bool has_wgmma = false;  // the files named *_sm90a.cu can run
};

DeviceCode device_code(const DeviceFacts& facts);

struct Target {
  DeviceFacts facts;
  DeviceCode code;
  std::string problem;  // why_unsupported(facts)
};

const Target& target_of(Device device);

cpu::Isa cpu_isa();

}  // namespace samebits
