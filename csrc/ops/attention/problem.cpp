// What makes an attention problem valid, and what its options mean.
#include <algorithm>

#include "core/call.h"
#include "ops/attention/plan.h"

namespace samebits {
namespace {

using Schedule = AttentionSchedule;

constexpr const char* kScheduleNames[] = {"whole", "split", "balanced", "prefill",
                                          "mixed"};  // in the order of the enum

std::string why_invalid_shape(const AttentionProblem& p) {
  if (p.dtype != DType::kFloat16 && p.dtype != DType::kBFloat16 && p.dtype != DType::kFloat32) {
    return join_text("q needs dtype float16 or bfloat16 or float32, got ", p.dtype);
  }
  if (p.cache_dtype != p.dtype && p.cache_dtype != DType::kFloat8E4M3) {
    return join_text("k_cache needs dtype ", p.dtype, " or float8_e4m3fn, got ", p.cache_dtype);
  }
  if (p.head_dim < 1 || p.head_dim > kMaxHeadDim) {
    return join_text("q needs a head size from 1 to ", kMaxHeadDim, ", got ", p.head_dim);
  }
  if (value_dim_of(p) < 1 || value_dim_of(p) > kMaxHeadDim) {
    return join_text("v_cache needs a head size from 1 to ", kMaxHeadDim, ", got ", value_dim_of(p));
  }
  if (p.kv_heads < 1 || p.q_heads < 1 || p.q_heads % p.kv_heads != 0) {
    return join_text("q needs a head count that is a multiple of k_cache's ", p.kv_heads, ", got ", p.q_heads);
  }
  if (p.keys < 0 || p.keys > kMaxPositions) {
    return join_text("k_cache needs from 0 to ", kMaxPositions, " keys a sequence, got ", p.keys);
  }
  const double rows = p.ragged ? static_cast<double>(p.rows) + p.batch : static_cast<double>(p.rows) * p.batch;
  if (p.batch < 0 || p.rows < 0 || std::max<double>(rows, std::max(p.rows, p.batch)) * p.q_heads > kMaxPositions) {
    return join_text("q needs from 0 to ", kMaxPositions, " rows times heads, got a batch of ", p.batch, " with ",
                     p.rows, " rows and ", p.q_heads, " heads");
  }
  return {};
}

std::string why_invalid_options(const AttentionProblem& p) {
  const AttentionOptions& o = p.options;
  if (o.window && *o.window < 1) return join_text("window needs to be 1 or more, got ", *o.window);
  if (o.window_right && *o.window_right < 0)
    return join_text("window_right needs to be 0 or more, got ", *o.window_right);
  if (o.window_right && *o.window_right > 0 && o.causal) return "window_right needs causal=False, got causal=True";
  if (o.schedule && !schedule_named(*o.schedule)) {
    return join_text("schedule needs to be whole, split, balanced, prefill or mixed, got ", *o.schedule);
  }
  if (p.tree && !o.causal) return "parents needs causal=True, got causal=False";
  if (p.tree && !p.ragged && p.rows > kMaxTreeNodes) {
    return join_text("parents needs at most ", kMaxTreeNodes, " nodes a sequence, got ", p.rows);
  }
  return {};
}

}  // namespace

const char* name_of(Schedule schedule) { return kScheduleNames[static_cast<int>(schedule)]; }

int keys_before(const AttentionOptions& options) {
  return clamp_to_int(options.window.value_or(kUnlimitedKeys) - 1, 0, kUnlimitedKeys);
}

int keys_after(const AttentionOptions& options) {
  return options.causal ? 0 : clamp_to_int(options.window_right.value_or(kUnlimitedKeys), 0, kUnlimitedKeys);
}

std::optional<Schedule> schedule_named(const std::string& name) {
  const auto found = std::find(std::begin(kScheduleNames), std::end(kScheduleNames), name);
  if (found == std::end(kScheduleNames)) return {};
  return static_cast<Schedule>(found - kScheduleNames);
}

std::string why_invalid_attention(const AttentionProblem& problem, const DeviceFacts& facts) {
  std::string why = why_unsupported(facts);
  if (why.empty()) why = why_invalid_shape(problem);
  return why.empty() ? why_invalid_options(problem) : why;
}

}  // namespace samebits
