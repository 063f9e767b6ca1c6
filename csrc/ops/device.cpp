#include "ops/device.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "ops/call.h"

namespace samebits {
namespace {

constexpr int kOldestSm = 80;

Target describe(DeviceFacts facts) {
  const DeviceCode code = device_code(facts);
  std::string problem = why_unsupported(facts);
  return {std::move(facts), code, std::move(problem)};
}

DeviceFacts cpu_facts() {
  DeviceFacts facts;
  facts.bytes_per_second = 20e9;  // nominal: it only ranks plans
  return facts;
}

bool cpu_has_avx2() {
#if SAMEBITS_WITH_AVX2
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such processor has F16C
#else
  return false;
#endif
}

}  // namespace

const char* built_architectures() { return SAMEBITS_CUDA_ARCHITECTURES; }

// Machine code runs on later devices of its own generation, and is preferred; PTX runs on any later device.
DeviceCode device_code(const DeviceFacts& facts) {
  int native = 0, portable = 0;
  for (const char* entry = facts.architectures.c_str(); *entry;) {
    char* end = nullptr;
    int sm = 10 * static_cast<int>(std::strtol(entry, &end, 10));
    if (*end == '.') sm += static_cast<int>(std::strtol(end + 1, &end, 10));
    if (sm <= facts.sm && sm / 10 == facts.sm / 10) native = std::max(native, sm);
    if (sm <= facts.sm && *end == '+') portable = std::max(portable, sm);
    while (*end && *end != ';' && *end != ' ') ++end;
    entry = *end ? end + 1 : end;
  }
  return native ? DeviceCode{native, true} : DeviceCode{portable, false};
}

std::string why_unsupported(const DeviceFacts& facts) {
  if (!facts.is_cuda() || (facts.sm >= kOldestSm && device_code(facts).sm != 0)) return {};
  const std::string device = join_text(facts.name, " is SM", facts.sm, ", and this build is for ", facts.architectures);
  if (facts.sm < kOldestSm) return join_text(device, "; samebits needs SM", kOldestSm, " or later");
  return join_text(device, "; reinstall with TORCH_CUDA_ARCH_LIST=", facts.sm / 10, ".", facts.sm % 10);
}

const Target& target_of(Device device) {
  if (!device.is_cuda()) {
    static const Target cpu = describe(cpu_facts());
    return cpu;
  }
  if constexpr (kBuiltWithCuda) {
    static std::mutex mutex;
    static std::map<int, Target> targets;
    const std::lock_guard lock(mutex);
    if (const auto found = targets.find(device.index); found != targets.end()) return found->second;
    return targets[device.index] = describe(cuda::read_device_facts(device.index));
  }
  throw Error(join_text(device, " needs a CUDA build, and this one is CPU-only; reinstall with nvcc on the PATH"));
}

const DeviceFacts& device_facts(Device device) { return target_of(device).facts; }

cpu::Isa cpu_isa() {
  static const bool has_avx2 = cpu_has_avx2();
  const char* forced = std::getenv("SAMEBITS_CPU_ISA");
  if (!forced || !*forced) return has_avx2 ? cpu::Isa::kAvx2 : cpu::Isa::kPortable;
  if (forced == std::string_view("portable")) return cpu::Isa::kPortable;
  if (forced == std::string_view("avx2") && has_avx2) return cpu::Isa::kAvx2;
  throw Error(join_text("SAMEBITS_CPU_ISA needs to be portable", has_avx2 ? " or avx2" : "", " here, got ", forced));
}

const char* cpu_isa_name() { return cpu_isa() == cpu::Isa::kAvx2 ? "avx2" : "portable"; }

}  // namespace samebits
