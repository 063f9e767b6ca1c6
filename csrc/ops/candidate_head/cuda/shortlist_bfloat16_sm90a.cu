#include "ops/candidate_head/cuda/shortlist.cuh"

namespace samebits::cuda {

template void launch_shortlist<bfloat16, true>(const Backend&, const CandidateHeadParams&, bool);

}  // namespace samebits::cuda
