#include "core/device.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "core/call.h"

namespace samebits {
namespace {

constexpr int kOldestSm = 80, kHopperSharedBytes = 227 << 10;
constexpr int kLeastSharedBytes = 99 << 10;  // what SM86, SM89 and SM120 allow a block; every kernel runs in it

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

// SAMEBITS_SHARED_KB plans for a card with less shared memory, so that one card can run the others' plans. 0 is unset.
[[maybe_unused]] int64_t shared_bytes_limit() {
  const char* text = std::getenv("SAMEBITS_SHARED_KB");
  if (!text || !*text) return 0;
  char* end = nullptr;
  const int64_t kb = std::strtoll(text, &end, 10);
  if (*end || kb < 99 || kb > 1024)
    throw Error(join_text("SAMEBITS_SHARED_KB needs to be from 99 to 1024, got ", text));
  return kb << 10;
}

constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512", "avx512_bf16"};  // in the order of the enum

// A processor that has one instruction set has those before it. The checks include the system's support.
cpu::Isa find_widest_isa() {
#if SAMEBITS_FOR_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such processor has F16C
    const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (!has_avx512) return cpu::Isa::kAvx2;
    const bool has_unit = __builtin_cpu_supports("avx512bf16") && cpu::bfloat16_unit_is_exact();
    return has_unit ? cpu::Isa::kAvx512Bf16 : cpu::Isa::kAvx512;
  }
#endif
  return cpu::Isa::kPortable;
}

cpu::Isa widest_isa() {
  static const cpu::Isa widest = find_widest_isa();
  return widest;
}

// At its peak, `vdpbf16ps` does twice the work of FMAs on AMD's Zen, but half of it on Intel's Xeons.
cpu::Isa fastest_isa() {
#if SAMEBITS_FOR_X86
  if (__builtin_cpu_is("intel")) return std::min(widest_isa(), cpu::Isa::kAvx512);
#endif
  return widest_isa();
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
  return {native ? native : portable, native == 90 && facts.shared_bytes >= kHopperSharedBytes};
}

std::string why_unsupported(const DeviceFacts& facts) {
  if (!facts.is_cuda()) return {};
  if (facts.sm >= kOldestSm && device_code(facts).sm != 0) {
    if (facts.sm_count >= 1 && facts.shared_bytes >= kLeastSharedBytes) return {};
    return join_text("the device needs 1 or more SMs with ", kLeastSharedBytes, " bytes of shared memory a block, got ",
                     facts.sm_count, " with ", facts.shared_bytes);
  }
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
    static std::map<std::pair<int, int64_t>, Target> targets;
    const int64_t limit = shared_bytes_limit();
    const std::lock_guard lock(mutex);
    if (const auto found = targets.find({device.index, limit}); found != targets.end()) return found->second;
    DeviceFacts facts = cuda::read_device_facts(device.index);
    if (limit) facts.shared_bytes = std::min(facts.shared_bytes, limit);
    return targets[{device.index, limit}] = describe(std::move(facts));
  }
  throw Error(join_text(device, " needs a CUDA build, and this one is CPU-only; reinstall with nvcc on the PATH"));
}

const DeviceFacts& device_facts(Device device) { return target_of(device).facts; }

cpu::Isa cpu_isa() {
  const char* forced = std::getenv("SAMEBITS_CPU_ISA");
  if (!forced || !*forced) return fastest_isa();
  std::string names;
  for (int isa = 0; isa <= static_cast<int>(widest_isa()); ++isa) {
    if (forced == std::string_view(kIsaNames[isa])) return static_cast<cpu::Isa>(isa);
    names.append(isa ? " or " : "").append(kIsaNames[isa]);
  }
  throw Error(join_text("SAMEBITS_CPU_ISA needs to be ", names, " here, got ", forced));
}

std::vector<std::string> cpu_isa_names() { return {kIsaNames, kIsaNames + static_cast<int>(widest_isa()) + 1}; }

const char* cpu_isa_name() { return kIsaNames[static_cast<int>(cpu_isa())]; }

}  // namespace samebits
