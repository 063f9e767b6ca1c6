#include "core/cuda/tensor_copy.cuh"

#include "core/cuda/launch.cuh"

namespace samebits::cuda {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

// Through the runtime, so that the library loads on a machine with no driver.
Encode find_encoder() {
  void* function = nullptr;
  check("samebits", cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Encode>(function);
}

// `element` is 1 or 2 bytes.
bool describe(const Backend& backend, CUtensorMap& map, const void* data, int element, int64_t row_bytes,
              std::initializer_list<Axis> axes, int box_bytes, int box_rows, bool swizzles = true) {
  if (!backend.dependent_launch || row_bytes == 0) return false;  // both need code for SM90 or later
  cuuint64_t sizes[5] = {static_cast<cuuint64_t>(row_bytes / element)}, strides[4];
  const cuuint32_t box[5] = {static_cast<cuuint32_t>(box_bytes / element), static_cast<cuuint32_t>(box_rows), 1, 1, 1};
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  int rank = 1;
  for (const Axis& axis : axes) {
    if (axis.size == 0 || (axis.size > 1 && axis.stride_bytes == 0)) return false;
    strides[rank - 1] = axis.size > 1 ? axis.stride_bytes : 16;
    sizes[rank++] = axis.size;
  }
  static const Encode encode = find_encoder();
  // Promotion to 256 bytes makes the two boxes of a row fetch each other's bytes, and costs 9%.
  return encode && encode(&map, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
                          const_cast<void*>(data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          !swizzles         ? CU_TENSOR_MAP_SWIZZLE_NONE
                          : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                            : CU_TENSOR_MAP_SWIZZLE_128B,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

bool describe_rows(const Backend& backend, CUtensorMap& map, const void* data, int64_t row_bytes,
                   std::initializer_list<Axis> axes, int box_bytes, int box_rows) {
  return describe(backend, map, data, 1, row_bytes, axes, box_bytes, box_rows);
}

bool describe_matrix(const Backend& backend, CUtensorMap& map, const void* data, int rows, int columns, int64_t stride,
                     int box_rows) {
  return describe(backend, map, data, 2, 2 * int64_t{columns}, {{rows, 2 * stride}}, 128, box_rows);
}

bool describe_table(const Backend& backend, CUtensorMap& map, const void* data, int64_t rows, int row_bytes,
                    int box_bytes, int box_rows) {
  return rows <= INT32_MAX &&
         describe(backend, map, data, 2, row_bytes, {{rows, row_bytes}}, box_bytes, box_rows, false);
}

}  // namespace samebits::cuda
