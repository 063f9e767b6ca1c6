// The library's calls into the CUDA runtime, other than launches.
#include <string>

#include "core/cuda/launch.cuh"
#include "samebits/error.h"

namespace samebits::cuda {
namespace {

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check("samebits", cudaDeviceGetAttribute(&value, name, device));
  return value;
}

}  // namespace

void check(const char* op, cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw Error(std::string(op) + ": CUDA failed: " + cudaGetErrorString(status));
}

void raise_shared_limit(const char* op, const void* kernel, int device, Carveout carveout) {
  cudaFuncAttributes attributes{};
  check(op, cudaFuncGetAttributes(&attributes, kernel));
  const int limit =
      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - static_cast<int>(attributes.sharedSizeBytes);
  check(op, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  if (carveout == Carveout::kLargest)
    check(op,
          cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
}

DeviceFacts read_device_facts(int device) {
  cudaDeviceProp properties{};
  check("samebits", cudaGetDeviceProperties(&properties, device));
  DeviceFacts facts;
  facts.name = properties.name;
  facts.sm = 10 * properties.major + properties.minor;
  facts.sm_count = properties.multiProcessorCount;
  facts.shared_bytes = static_cast<int64_t>(properties.sharedMemPerBlockOptin);
  facts.l2_bytes = properties.l2CacheSize;
  // The clock is in kHz, and the bus moves data on both of its edges.
  facts.bytes_per_second = 2e3 * attribute(cudaDevAttrMemoryClockRate, device) * properties.memoryBusWidth / 8;
  facts.architectures = built_architectures();
  return facts;
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check("samebits", cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(void* host, const void* device, int64_t bytes, void* stream) {
  check("samebits", cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, static_cast<cudaStream_t>(stream)));
  check("samebits", cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

}  // namespace samebits::cuda
