#include "samebits/tensor.h"

namespace samebits {
namespace {

struct DTypeFacts {
  const char* name;
  int bytes;
};

// In the order of DType.
constexpr DTypeFacts kDTypes[] = {{"float16", 2},       {"bfloat16", 2}, {"float32", 4},      {"float64", 8},
                                  {"float8_e4m3fn", 1}, {"int8", 1},     {"uint8", 1},        {"int32", 4},
                                  {"int64", 8},         {"bool", 1},     {"another dtype", 1}};

}  // namespace

int element_bytes(DType dtype) { return kDTypes[static_cast<int>(dtype)].bytes; }
const char* dtype_name(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }

}  // namespace samebits
