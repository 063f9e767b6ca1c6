#pragma once

#include <string>
#include <vector>

#include "samebits/context.h"
#include "samebits/device.h"
#include "samebits/tensor.h"

namespace samebits {

// out [..., N] = x [..., K] @ weight [N, K]^T + bias [N].
// `constant_weight` is the caller's word that no earlier kernel on the stream is still writing `weight`.
// `next_weight` is a hint: a matrix that a later call will read, part of which may be fetched into L2 as this one ends.
// `schedule` forces one of linear_schedules(), and changes no bit.
SAMEBITS_API void linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight,
                         const OptionalTensor& bias = {}, bool constant_weight = false,
                         const OptionalTensor& next_weight = {}, const std::optional<std::string>& schedule = {});

// linear(), with the bits that it has on the matrix which `codes` and `scales` stand for. x is float16 or bfloat16.
// docs/quantized.md has their layout. With T = ceil(N / 64) tiles, C = ceil(K / 64) chunks and G groups:
//   int4:   codes uint8 [T, C, 2048]; scales of x's dtype, [T, G, 64], or [T, G, 128] with zero points
//   float8: codes float8 [T, C, 4096]; scales float32, [T, G, 64], or [T, G, 4] where a tile's outputs share one
SAMEBITS_API void quantized_linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& codes,
                                   const Tensor& scales, const OptionalTensor& bias = {}, bool constant_weight = false,
                                   const std::optional<std::string>& schedule = {});

// out [n, H, N] = x [n, H, K] @ weight [H, N, K]^T for each head, with the bits of linear().
SAMEBITS_API void head_linear(const Context& context, const Tensor& out, const Tensor& x, const Tensor& weight);

enum class WeightFormat { kDense, kInt4, kFloat8, kMxfp4 };  // the last is for experts only

struct LinearProblem {
  int64_t rows = 1;
  int64_t outputs = 1;
  int64_t inputs = 1;
  DType dtype = DType::kBFloat16;
  WeightFormat format = WeightFormat::kDense;
  bool aligned = true;           // every row of x, and of a dense weight, starts and ends on a multiple of 16 bytes
  bool constant_weight = false;  // or a next_weight is given, which has the same plan
};

struct LinearPlan {
  std::string kernel;    // "resident", "wgmma", "few_rows", "many_rows", "float32" or "cpu"
  std::string schedule;  // the kernel with all its settings, as linear() takes it
  int tile_rows = 0;     // of one block, at a time; 0 for "float32" and "cpu"
  int tile_outputs = 0;
  int split = 1;  // the blocks that share the input axis of a tile
  int64_t blocks = 0;
  double flops = 0;
  double bytes_moved = 0;
  double estimated_us = 0;
};

// The plan that linear() follows, or that of `schedule`. Launches nothing, and throws for a call that would be refused.
SAMEBITS_API LinearPlan plan_linear(const LinearProblem& problem, const DeviceFacts& facts,
                                    const std::optional<std::string>& schedule = {});

// Every schedule that the planner weighs for this problem.
SAMEBITS_API std::vector<std::string> linear_schedules(const LinearProblem& problem, const DeviceFacts& facts);

}  // namespace samebits
