#include "ops/candidate_head/cuda/shortlist.cuh"

namespace samebits::cuda {

template void launch_shortlist<half, true>(const Backend&, const CandidateHeadParams&, bool);

}  // namespace samebits::cuda
