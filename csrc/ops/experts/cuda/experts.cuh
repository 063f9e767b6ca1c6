// What the experts' kernels share. Every product has linear's order of sums, from ops/linear/geometry.h.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/experts/params.h"
#include "ops/linear/cuda/linear.cuh"
#include "ops/rows/cuda/row_steps.cuh"

namespace samebits::cuda {

// The first kernel of two multiplies by gate and up, and applies the activation. The second multiplies by down.
enum class Stage { kGated, kDown };

SAMEBITS_DEVICE float activate(const Activation& a, float gate, float up) {
  if (a.kind != Activation::kClamped) return gated(gate, up, a.kind == Activation::kGelu);
  gate = gate > a.limit ? a.limit : gate;  // a NaN stays
  up = up > a.limit ? a.limit : up < -a.limit ? -a.limit : up;
  return gate / (1.0f + expf(-a.alpha * gate)) * (up + 1.0f);
}

// What to add to an output's total. That is never -0, so a zero changes no bit.
template <class T>
SAMEBITS_DEVICE float bias_of(const ExpertMatrix& m, int output) {
  return m.bias && output < m.outputs ? widen(reinterpret_cast<const T*>(m.bias)[output]) : 0.0f;
}

template <class T>
SAMEBITS_DEVICE T* wide_row(const ExpertsParams& p, int place) {
  return reinterpret_cast<T*>(p.scratch.wide) + place * p.scratch.wide_pitch;
}
template <class T>
SAMEBITS_DEVICE T* inner_row(const ExpertsParams& p, int place) {
  return reinterpret_cast<T*>(p.scratch.inner) + place * p.scratch.inner_pitch;
}

// with_weight_type(), and the format that only experts have.
template <class Body>
void with_expert_type(const ExpertsParams& p, Body body) {
  if (p.format != WeightFormat::kMxfp4) return with_weight_type(p, body);
  with_16_bits(p.dtype,
               [&](auto element) { body(element, std::integral_constant<WeightFormat, WeightFormat::kMxfp4>()); });
}

void launch_lone(const Backend& backend, const ExpertsParams& p);
void launch_float32(const Backend& backend, const ExpertsParams& p);
// Fills the scratch memory's tiles, places and sorted rows, for tiles of `tile_rows`.
void launch_sorting(const Backend& backend, const ExpertsParams& p, int tile_rows);
void launch_combining(const Backend& backend, const ExpertsParams& p);
// These two sort, and leave each pair's result in its place.
void launch_tiles(const Backend& backend, const ExpertsParams& p);
// Returns false, with nothing launched, for a layout that TMA copies cannot read.
template <WeightFormat kFormat>
bool launch_wgmma(const Backend& backend, const ExpertsParams& p);

}  // namespace samebits::cuda
