// attention's prefill kernel, for Hopper: many rows, where the time is arithmetic.
//
// A block owns 128 packed rows of one KV head, and all their lanes. The producer warps are the decode kernel's; two
// warp groups compute with wgmma (prefill_rows.cuh). A tensor-core element has the same bits from wgmma as from
// mma.sync, whichever side each operand takes, so both kernels give one result. ops/attention/params.h has the order of
// sums.
#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/panel_loader.cuh"
#include "ops/attention/cuda/prefill_rows.cuh"

namespace samebits::cuda {
namespace {

constexpr int kComputeWarps = 4 * kComputeGroups;
constexpr int kThreads = (kComputeGroups + 1) * kWarpGroup;
// A compute thread holds two sets of 68 accumulators, the scores and the weights. Together these fill the SM's 65,536.
constexpr int kComputeRegisters = 224, kLoaderRegisters = 56;

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ CacheMaps maps) {
  using T = typename S::Element;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<PrefillShared<S>*>(memory);
  if (threadIdx.x < sizeof shared.ones / 4) shared.ones[threadIdx.x] = pack_pair<T>(1, 1);
  if (threadIdx.x == 0) shared.ballot.init((kComputeWarps + 2) * kWarp);
  shared.init(kComputeWarps);
  take_turn();
  clear_unowned_rows<T>(p);
  WorkItem item = whole_work_item(p, kPrefillRowTile);
  item.unit.sequence.tree = false;  // as the planner ensures; this lets the compiler drop the code for trees
  if (item.unit.count == 0) return;

  RingCursor cursor;
  const int warp = uniform_warp_id();
  const auto any = [&](bool vote) { return shared.ballot.any(vote); };
  if (warp >= kComputeWarps) {
    lower_register_limit<kLoaderRegisters>();
    const int side = warp - kComputeWarps;
    if (side > kValues) return;
    for_each_pass(p, item, pass_for(p, item, item.unit, nullptr), shared.pass, shared.paths, any,
                  [&](const Pass& pass) {
                    PanelLoader<S, PrefillShared<S>>(p, maps, pass, shared, side).run(cursor, S::kMaxStages);
                    return false;
                  });
  } else {
    raise_register_limit<kComputeRegisters>();
    for_each_pass(p, item, pass_for(p, item, item.unit, nullptr), shared.pass, shared.paths, any,
                  [&](const Pass& pass) { return PrefillRows<S>(p, shared, warp / 4).run(pass, cursor); });
  }
}

template <class T, int kHeadBucket>
void launch_instance(const Backend& backend, const AttentionParams& p) {
  using S = PanelShape<T, T, kHeadBucket>;
  const Grid grid{greater(p.launch.blocks, 1), kThreads, PrefillShared<S>::bytes(S::kMaxStages)};
  launch_kernel<prefill_kernel<S>>("attention", backend, grid, p, CacheMaps::of<S>(backend, p));
}

template <class T>
void launch_for_head_size(const Backend& backend, const AttentionParams& p) {
  p.cache.widest() <= 64 ? launch_instance<T, 64>(backend, p) : launch_instance<T, 128>(backend, p);
}

}  // namespace

void launch_prefill(const Backend& backend, const AttentionParams& p) {
  p.dtype == DType::kFloat16 ? launch_for_head_size<half>(backend, p) : launch_for_head_size<bfloat16>(backend, p);
}

}  // namespace samebits::cuda
