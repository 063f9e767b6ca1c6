// The first argument of every launcher. Each params header declares one `launch` per backend, found through it.
#pragma once

#include <cstdint>

#include "samebits/context.h"
#include "samebits/device.h"

namespace samebits {

namespace cuda {

struct Backend {
  void* stream;
  int device;
  int sm_count;
  bool dependent_launch;  // the code that will run was compiled for SM90 or later
  bool has_wgmma;         // the device is Hopper, and the build holds the files named *_sm90a.cu
};

// The runtime calls that host code needs.
DeviceFacts read_device_facts(int device);
bool is_capturing(void* stream);
void copy_to_host(void* host, const void* device, int64_t bytes, void* stream);  // waits for the stream

}  // namespace cuda

namespace cpu {

// The last has no kernels of its own: it is AVX-512's, with `has_bfloat16_unit`.
enum class Isa { kPortable, kAvx2, kAvx512, kAvx512Bf16 };

template <Isa>
struct Backend {
  const Context& context;
  bool has_bfloat16_unit = false;
};

// Tries the arithmetic of `vdpbf16ps`, which the processor must have.
bool bfloat16_unit_is_exact();

}  // namespace cpu

}  // namespace samebits

#define SAMEBITS_DECLARE_LAUNCHERS(Params)    \
  namespace cuda {                            \
  void launch(const Backend&, const Params&); \
  }                                           \
  namespace cpu {                             \
  template <Isa isa>                          \
  void launch(Backend<isa>, const Params&);   \
  }
