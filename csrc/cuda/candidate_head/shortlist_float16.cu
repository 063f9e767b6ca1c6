#include "cuda/candidate_head/shortlist.cuh"

namespace samebits::cuda {

template void launch_shortlist<half>(const Backend&, const CandidateHeadParams&, bool);

}  // namespace samebits::cuda
