#include "ops/rounds/rounds.h"

#include "core/call.h"
#include "ops/rounds/params.h"

namespace samebits::rounds {
namespace {

constexpr int64_t kAny = Shape::kAny;

enum class Use { kRead, kWrite };

template <class T = int32_t>
T* declare(Call& call, Use use, const char* name, const Tensor& tensor, const Shape& shape) {
  constexpr DType kDType = sizeof(T) == 8 ? DType::kInt64 : sizeof(T) == 4 ? DType::kInt32 : DType::kBool;
  (use == Use::kWrite ? call.output(name, tensor) : call.input(name, tensor)).dtype(kDType).shape(shape).dense_rows();
  return static_cast<T*>(tensor.data);
}

Texts check_texts(Call& call, Use use, const TextTensors& texts) {
  int32_t* tokens = declare(call, use, "texts", texts.tokens, {kAny, kAny});
  const int64_t batch = texts.tokens.size(0), capacity = texts.tokens.size(1);
  call.require(batch > 0 && capacity > 0 && texts.tokens.stride(0) == capacity,
               "texts needs to be contiguous and not empty");
  call.at_most("texts' size", batch * capacity, kMaxPositions);
  return {tokens, declare(call, use, "lengths", texts.lengths, {batch}),
          declare(call, use, "limits", texts.limits, {batch}), static_cast<int>(batch), static_cast<int>(capacity)};
}

Drafts check_drafts(Call& call, Use use, const Tensor& drafts, int batch) {
  return {declare(call, use, "drafts", drafts, {batch, kAny}), drafts.stride(0),
          call.at_most("drafts' width", drafts.size(1), kMaxPositions)};
}

}  // namespace

void look_up(const Context& context, const Tensor& drafts, const TextTensors& texts) {
  Call call("look_up", context, "texts", texts.tokens);
  LookUpParams p{};
  p.texts = check_texts(call, Use::kRead, texts);
  p.drafts = check_drafts(call, Use::kWrite, drafts, p.texts.batch);
  call.run(p);
}

void pack(const Context& context, const Tensor& rows, const Tensor& row_seeds, const Tensor& row_offsets,
          const Tensor& seq_lens, const TextTensors& texts, const Tensor& drafts, const Tensor& seeds) {
  Call call("pack", context, "texts", texts.tokens);
  PackParams p{};
  p.texts = check_texts(call, Use::kRead, texts);
  const int64_t batch = p.texts.batch;
  p.drafts = check_drafts(call, Use::kRead, drafts, p.texts.batch);
  p.seeds = declare<int64_t>(call, Use::kRead, "seeds", seeds, {batch});
  p.tokens = declare(call, Use::kWrite, "rows", rows, {4, kAny});
  p.rows = call.at_most("the row count", rows.size(1), kMaxPositions);
  call.require(p.rows >= batch * (1 + p.drafts.width), "rows needs room for every draft, got ", p.rows);
  p.positions = p.tokens + rows.stride(0);
  p.slots = p.positions + rows.stride(0);
  p.next_positions = p.slots + rows.stride(0);
  p.row_seeds = declare<int64_t>(call, Use::kWrite, "row_seeds", row_seeds, {p.rows});
  p.row_offsets = declare(call, Use::kWrite, "row_offsets", row_offsets, {batch + 1});
  p.seq_lens = declare(call, Use::kWrite, "seq_lens", seq_lens, {batch});
  call.run(p);
}

void accept(const Context& context, const Tensor& counts, const TextTensors& texts, const Tensor& tokens,
            const Tensor& picks, const Tensor& row_offsets, const Tensor& is_end) {
  Call call("accept", context, "texts", texts.tokens);
  AcceptParams p{};
  p.texts = check_texts(call, Use::kWrite, texts);
  p.counts = declare(call, Use::kWrite, "counts", counts, {p.texts.batch});
  p.tokens = declare(call, Use::kRead, "tokens", tokens, {kAny});
  p.rows = call.at_most("the row count", tokens.size(0), kMaxPositions);
  p.picks = declare(call, Use::kRead, "picks", picks, {p.rows});
  p.row_offsets = declare(call, Use::kRead, "row_offsets", row_offsets, {p.texts.batch + 1});
  p.is_end = declare<bool>(call, Use::kRead, "is_end", is_end, {kAny});
  p.vocabulary = call.at_most("is_end's length", is_end.size(0), INT32_MAX);
  call.run(p);
}

}  // namespace samebits::rounds
