// A few rows times a dense matrix, where memory is the limit. It has matrix.h's order of sums.
//
// A processor's own prefetcher fetches the most from several long runs of addresses. So the outputs are cut into four
// streams, and a tile takes one whole row of the matrix from each.
#pragma once

#include "core/cpu/matrix.h"
#include "core/cpu/tiles.h"
#include "ops/linear/params.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {

// One wide tile must hold all rows, and all their slices must be prepared at once.
inline bool can_stream(const LinearParams& p) {
  return p.format == WeightFormat::kDense && p.rows <= kWideTileRows && p.inputs <= kRowBlock / p.rows * kSlice;
}

// Calls consume(first output, count, sums), with up to a panel of outputs at a time.
template <class T, class Dots, class Consume>
__attribute__((noinline)) void multiply_streams(const LinearParams& p, Dots kernel, Span outputs, Consume consume) {
  constexpr int kStreams = kWidestTile, kLeadBytes = 1024;  // prefetching further ahead is slower
  const int slices = ceil_div(p.inputs, kSlice), length = ceil_div(outputs.size(), kStreams);
  const auto width_of = [&](int slice) { return lesser(p.inputs - slice * kSlice, kSlice); };
  alignas(64) WideRow x[kRowBlock];  // [slice][row]
  for (int i = 0; i < slices * p.rows; ++i) {
    kernel.prepare(x[i], p.x.row<T>(i % p.rows) + i / p.rows * kSlice, width_of(i / p.rows));
  }
  // Rows of one slice share a call, which would otherwise cost as much as a short row.
  const int at_once = slices == 1 ? kPanel / kStreams : 1;
  for (int first_step = 0; first_step < length; first_step += kPanel) {
    const int steps = lesser(length - first_step, kPanel);
    alignas(64) PanelRow sums[kStreams][kTileRows], dots[kTileRows];
    for (PanelRow* stream : sums) std::memset(stream, 0, p.rows * sizeof *stream);
    for (int step = 0; step < steps; step += at_once) {
      const int count = lesser(steps - step, at_once);
      for (int slice = 0; slice < slices; ++slice) {
        const void *rows[kPanel], *upcoming[kPanel];  // [step][stream]
        for (int i = 0; i < kStreams; ++i) {
          for (int j = 0, output = outputs.begin + i * length + first_step + step; j < count; ++j, ++output) {
            const T* row = p.weight_row<T>(lesser(output, outputs.end - 1)) + slice * kSlice;
            rows[j * kStreams + i] = row, upcoming[j * kStreams + i] = row + kLeadBytes / sizeof(T);
          }
        }
        const Panel panel{p.dtype, rows, {0, count * kStreams}, upcoming};
        kernel.multiply(dots, x + slice * p.rows, p.rows, panel, width_of(slice));
        for (int r = 0; r < p.rows; ++r) {
          for (int j = 0; j < count; ++j) {
            SAMEBITS_UNROLL for (int i = 0; i < kStreams; ++i) sums[i][r][step + j] += dots[r][j * kStreams + i];
          }
        }
      }
    }
    for (int i = 0, first = outputs.begin + first_step; i < kStreams && first < outputs.end; ++i, first += length) {
      consume(first, lesser(outputs.end - first, steps), sums[i]);
    }
  }
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu
