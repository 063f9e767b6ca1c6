// Which code runs on a device.
#pragma once

#include <string>

#include "params/backends.h"
#include "samebits/device.h"

namespace samebits {

inline constexpr bool kBuiltWithCuda = SAMEBITS_WITH_CUDA;
inline constexpr bool kBuiltForX86 = SAMEBITS_FOR_X86;

// The built code that the driver picks for a device.
struct DeviceCode {
  int sm = 0;           // what it was compiled for; 0 if nothing fits
  bool native = false;  // machine code, not PTX

  bool has_wgmma() const { return native && sm == 90; }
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
