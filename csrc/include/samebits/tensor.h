#pragma once

#include <cstdint>
#include <optional>

#include "samebits/export.h"

namespace samebits {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kFloat8E4M3, kInt8, kUInt8, kInt32, kInt64, kBool, kOther };

SAMEBITS_API int element_bytes(DType dtype);
SAMEBITS_API const char* dtype_name(DType dtype);  // torch's name, without the "torch."

struct Device {
  enum class Type { kCpu, kCuda };
  Type type = Type::kCpu;
  int index = 0;

  bool is_cuda() const { return type == Type::kCuda; }
  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
};

inline constexpr int kMaxRank = 8;

// A view of the caller's memory. Strides count elements and are never negative.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kOther;
  Device device;
  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};

  // A negative dimension counts from the end.
  int64_t size(int dim) const { return sizes[dim < 0 ? dim + rank : dim]; }
  int64_t stride(int dim) const { return strides[dim < 0 ? dim + rank : dim]; }
  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }
};

using OptionalTensor = std::optional<Tensor>;

}  // namespace samebits
