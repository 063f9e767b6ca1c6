// A pass takes a few lines of each chunk of a fragment, and keeps the sums of their outputs in registers.
#if defined(SAMEBITS_ISA_AVX2) || defined(SAMEBITS_ISA_AVX512)

#include "ops/linear/cpu/int4_rows.h"

#include "ops/linear/cpu/fragment.h"
#include "ops/linear/cpu/int4_tables.h"

namespace samebits::cpu {
inline namespace SAMEBITS_ISA {
namespace {

using Int4Fragment = Fragment<WeightFormat::kInt4>;

// For each half of a chunk, the odd columns and then the even ones, in the order of the words.
void prepare_row(float* target, const BFloat16* source, int width) {
  for (int c = 0; c < width; c += kHalfChunk) {
    const Vec pairs = transposed(load(reinterpret_cast<const float*>(source + c)));
    SAMEBITS_UNROLL for (int i = 0; i < kRegs; ++i) {
      spill(target + c + i * kRegLanes, odd_halves(pairs.regs[i]));
      spill(target + c + kVec + i * kRegLanes, even_halves(pairs.regs[i]));
    }
  }
}

// A whole number from 0 to 15, which is `value` if that is one.
SAMEBITS_INLINE Reg some_code(Reg value) {
  return (Reg)((RegBits)(value + 0x1p23f) & (bits_of(0x1p23f) | 15)) - 0x1p23f;
}

// A chunk has kGroups groups, or is part of one. Returns whether tables can stand for them all.
template <int kGroups>
bool set_tables(GroupTables* tables, const Int4Fragment fragment) {
  RegBits least = ~RegBits{}, largest{}, strays{};
  for (int i = 0; i < fragment.chunks() * kGroups; ++i) {
    Vec scales, zero_points;
    fragment.widen_record<BFloat16>(scales, zero_points, fragment.record(i / kGroups, i % kGroups));
    tables[i].set(scales, zero_points);
    SAMEBITS_UNROLL for (int part = 0; part < kRegs; ++part) {
      const RegBits size = (RegBits)scales.regs[part] & ~kSignBit;
      least = least < size ? least : size, largest = largest > size ? largest : size;
      strays |= (RegBits)zero_points.regs[part] ^ (RegBits)some_code(zero_points.regs[part]);
    }
  }
  const RegBits unfit = strays | (RegBits)(least < bits_of(kLeastScale)) | (RegBits)(largest > bits_of(kLargestScale));
  uint32_t any = 0;
  for (int i = 0; i < kRegLanes; ++i) any |= unfit[i];
  return any == 0;
}

// dots[row][output] are the partial sums, of the outputs of kLines lines from g on.
template <int kRows, int kLines, int kGroups>
__attribute__((noinline)) void multiply_lines(Vec (&dots)[kRows][kFragment], const WideRow* x,
                                              const Int4Fragment& fragment, const GroupTables* tables, int g) {
  Vec sums[kRows][2][kLines] = {};
  const char* codes = fragment.codes(0) + g * kCacheLine;
  const char* upcoming = fragment.upcoming_codes() + g * fragment.chunks() * kCacheLine;
  const float *inputs = x[0], *const end = inputs + fragment.chunks() * kInputChunk;
  for (; inputs < end; inputs += kInputChunk, codes += block_bytes(WeightFormat::kInt4), tables += kGroups) {
    SAMEBITS_UNROLL for (int line = 0; line < kLines; ++line, upcoming += kCacheLine) {
      prefetch(upcoming, 0);
      Pairs pairs[kRegs][2][2];  // [part][lower][half]
      SAMEBITS_UNROLL for (int lower = 0; lower < 2; ++lower) {
        SAMEBITS_UNROLL for (int i = 0; i < kRegs; ++i) {
          const RegBits words = load_words(codes + line * kCacheLine + i * sizeof(Reg));
          SAMEBITS_UNROLL for (int half = 0; half < 2; ++half) {
            pairs[i][lower][half] = look_up_pairs(tables[half % kGroups][2 * (g + line) + lower], words, lower, half);
          }
        }
      }
      // The chains take turns, or each FMA would wait for the one before it.
      SAMEBITS_UNROLL for (int step = 0; step < 4; ++step) {
        SAMEBITS_UNROLL for (int i = 0; i < kRegs; ++i) {
          SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
            const Reg left = in_register(load_reg(inputs + r * std::extent_v<WideRow> + step * kVec + i * kRegLanes));
            SAMEBITS_UNROLL for (int lower = 0; lower < 2; ++lower) {
              Reg& sum = sums[r][lower][line].regs[i];
              sum = flushing_fma(left, weights_of(pairs[i][lower][step / 2], step % 2), sum);
            }
          }
        }
      }
    }
  }
  SAMEBITS_UNROLL for (int r = 0; r < kRows; ++r) {
    SAMEBITS_UNROLL for (int i = 0; i < 2 * kLines; ++i) {
      dots[r][g + i / 2 + i % 2 * kOwners] = transposed(sums[r][i % 2][i / 2]);
    }
  }
}

template <int kRows, int kGroups>
__attribute__((noinline)) bool multiply_tile(PanelRow* dots, const WideRow* x, const LinearParams& p, int first,
                                             Span slice) {
  constexpr int kLines = kRegs > 1 || kRows > 3 ? 1 : kRows > 1 ? 2 : 4;  // up to 8 chains, as the registers allow
  for (int i = 0; i < lesser(p.outputs - first, kPackedTile); i += kFragment) {
    const Int4Fragment fragment(p.packed, first + i, slice);
    GroupTables tables[kSlice / kInputChunk * kGroups];
    if (!set_tables<kGroups>(tables, fragment)) return false;
    Vec partial[kRows][kFragment];
    for (int g = 0; g < kOwners; g += kLines) multiply_lines<kRows, kLines, kGroups>(partial, x, fragment, tables, g);
    for (int r = 0; r < kRows; ++r) sum_each<FlushingAdd>(partial[r], dots[r] + i);
  }
  return true;
}

}  // namespace

bool multiply_int4_rows(PanelRow* dots, const LinearParams& p, int first, Span slice) {
  if (slice.size() % kInputChunk != 0) return false;
  alignas(64) WideRow x[kMostInt4Rows];
  for (int r = 0; r < p.rows; ++r) prepare_row(x[r], p.x.row<BFloat16>(r) + slice.begin, slice.size());
  const Flushing flushing;
  bool done = false;
  with_tile_rows<kMostInt4Rows>(0, p.rows, [&](int, auto count) {
    constexpr int kRows = decltype(count)::value;
    done = (p.packed.group_shift == 0 ? multiply_tile<kRows, 2> : multiply_tile<kRows, 1>)(dots, x, p, first, slice);
  });
  return done;
}

}  // namespace SAMEBITS_ISA
}  // namespace samebits::cpu

#endif
