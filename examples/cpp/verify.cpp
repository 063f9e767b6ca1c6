// Attention from C++, without torch: four draft rows in one call have the bits of four decode steps.
#include <samebits/attention.h>
#include <samebits/error.h>

#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int64_t kHeads = 8, kKvHeads = 2, kHeadDim = 64, kKeys = 300, kRows = 4;

std::vector<float> random_values(int64_t count) {
  static std::mt19937 engine;
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

// Memory that holds [tokens, heads, D], as the [1, heads, tokens, D] that the ops take.
samebits::Tensor heads_view(float* data, int64_t heads, int64_t tokens) {
  return {data, samebits::DType::kFloat32, {}, 4, {1, heads, tokens, kHeadDim}, {0, kHeadDim, heads * kHeadDim, 1}};
}

}  // namespace

int main() {
  constexpr int64_t kRowSize = kHeads * kHeadDim;
  std::vector<float> q = random_values(kRows * kRowSize), verified(q.size(), NAN), decoded(q.size(), 0);
  std::vector<float> k = random_values(kKeys * kKvHeads * kHeadDim), v = random_values(k.size());

  // The default context runs on the calling thread. This one also lends the op a workspace.
  std::vector<char> workspace;
  samebits::Context context;
  context.allocate = [&](int64_t bytes) {
    workspace.resize(bytes);
    return workspace.data();
  };

  const auto attend = [&](std::vector<float>& out, int64_t first_row, int64_t rows) {
    int64_t live_keys = kKeys - kRows + first_row + rows;
    samebits::AttentionArgs args;
    args.out = heads_view(&out[first_row * kRowSize], kHeads, rows);
    args.q = heads_view(&q[first_row * kRowSize], kHeads, rows);
    args.cache.k = heads_view(k.data(), kKvHeads, kKeys);
    args.cache.v = heads_view(v.data(), kKvHeads, kKeys);
    args.seq_lens = samebits::Tensor{&live_keys, samebits::DType::kInt64, {}, 1, {1}, {1}};
    samebits::attention(context, args);
  };

  try {
    attend(verified, 0, kRows);
    for (int64_t row = 0; row < kRows; ++row) attend(decoded, row, 1);
  } catch (const samebits::Error& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
  const bool same = std::memcmp(verified.data(), decoded.data(), q.size() * sizeof(float)) == 0;
  std::cout << "verifying " << (same ? "has" : "DOES NOT have") << " the bits of decoding\n";
  return same ? 0 : 1;
}
