#include "ops/rounds/rounds.h"

#include "core/call.h"
#include "core/tensor_views.h"
#include "ops/rounds/params.h"

namespace samebits::rounds {
namespace {

constexpr int64_t kAny = Shape::kAny;

enum class Use { kRead, kWrite };

int32_t* declare(Call& call, Use use, const char* name, const Tensor& tensor, const Shape& shape) {
  const Argument& argument = use == Use::kWrite ? call.output(name, tensor) : call.input(name, tensor);
  argument.dtype(DType::kInt32).shape(shape).dense_rows();
  return static_cast<int32_t*>(tensor.data);
}

Table check_table(Call& call, Use use, const char* name, const Tensor& tensor, const Shape& shape) {
  return {declare(call, use, name, tensor, shape), tensor.stride(0), call.at_most(name, tensor.size(1), kMaxPositions)};
}

Texts check_texts(Call& call, Use use, const TextTensors& texts) {
  int32_t* tokens = declare(call, use, "texts", texts.tokens, {kAny, kAny});
  const int64_t places = texts.tokens.size(0), capacity = texts.tokens.size(1);
  call.require(places > 0 && capacity > 0 && texts.tokens.stride(0) == capacity,
               "texts needs to be contiguous and not empty");
  return {tokens, declare(call, use, "lengths", texts.lengths, {places}),
          declare(call, Use::kRead, "limits", texts.limits, {places}),
          call.at_most("the number of places", places, kMaxPositions),
          call.at_most("texts' width", capacity, kMaxPositions)};
}

Entries check_entries(Call& call, const Tensor& entries) {
  const int32_t* fields = declare(call, Use::kRead, "entries", entries, {kAny, 4});
  call.require(entries.size(0) > 0 && entries.stride(0) == 4, "entries needs to be contiguous and not empty");
  return {fields, call.at_most("the number of entries", entries.size(0), kMaxPositions)};
}

}  // namespace

void look_up(const Context& context, const Tensor& drafts, const TextTensors& texts, const Tensor& entries) {
  Call call("look_up", context, "texts", texts.tokens);
  LookUpParams p{};
  p.texts = check_texts(call, Use::kRead, texts);
  p.entries = check_entries(call, entries);
  p.drafts = check_table(call, Use::kWrite, "drafts", drafts, {p.entries.count, kAny});
  call.run(p);
}

void pack(const Context& context, const PackedTensors& out, const TextTensors& texts, const Tensor& entries,
          const Tensor& drafts, const Tensor& leaves, const Tensor& pages, const Tensor& settings, int64_t page_size,
          int64_t model) {
  Call call("pack", context, "texts", texts.tokens);
  PackParams p{};
  p.texts = check_texts(call, Use::kWrite, texts);
  p.entries = check_entries(call, entries);
  const int count = p.entries.count;
  p.drafts = check_table(call, Use::kRead, "drafts", drafts, {count, kAny});
  p.leaves = check_table(call, Use::kRead, "leaves", leaves, {count, kAny});
  call.require(
      model == PackParams::kTarget || (model > 0 && model <= PackParams::kOnTargetsCache && p.leaves.width == 0),
      "model needs to be 0, or 1 or 2 with no leaves");
  p.pages = check_table(call, Use::kRead, "pages", pages, {p.texts.places, kAny});
  p.settings = check_table(call, Use::kRead, "settings", settings, {p.texts.places, kAny});
  p.page_size = call.at_most("page_size", page_size, kMaxPositions);
  call.require(page_size > 0 && p.pages.width * page_size >= p.texts.capacity, "pages needs to cover a whole text");
  p.model = static_cast<PackParams::Model>(model);

  p.rows = check_table(call, Use::kWrite, "rows", out.rows, {PackParams::kRowFields, kAny});
  p.draws = check_table(call, Use::kWrite, "draws", out.draws, {PackParams::kDrawFields, kAny});
  p.row_settings = check_table(call, Use::kWrite, "row_settings", out.row_settings, {p.draws.width, p.settings.width});
  p.block_table = check_table(call, Use::kWrite, "block_table", out.block_table, {count, p.pages.width});
  p.row_offsets = declare(call, Use::kWrite, "row_offsets", out.row_offsets, {count + 1});
  p.logit_offsets = declare(call, Use::kWrite, "logit_offsets", out.logit_offsets, {count + 1});
  p.seq_lens = declare(call, Use::kWrite, "seq_lens", out.seq_lens, {count});
  p.states = check_table(call, Use::kWrite, "states", out.states, {PackParams::kStateFields, kAny});
  call.require(p.states.width == 0 || p.states.width == count, "states needs a column for each entry, or none");
  p.held = declare(call, Use::kWrite, "held", out.held, {p.texts.places});
  call.run(p);
}

void penalize(const Context& context, const Tensor& out, const Tensor& logits, const TextTensors& texts,
              const Tensor& draws, const Tensor& penalties, const Tensor& prompt_lengths) {
  Call call("penalize", context, "logits", logits);
  PenalizeParams p{};
  p.texts = check_texts(call, Use::kRead, texts);
  call.input("logits", logits).floating().rank(2, "[rows, vocabulary]").dense_rows();
  p.rows = call.at_most("logits' row count", logits.size(0), kMaxPositions);
  p.width = call.at_most("logits' width", logits.size(1), kMaxPositions);
  call.output("out", out).dtype(DType::kFloat32).shape(Shape(logits)).dense_rows();
  call.input("penalties", penalties).dtype(DType::kFloat32).shape({p.rows, 3}).dense_rows();
  call.input("prompt_lengths", prompt_lengths).dtype(DType::kInt32).shape({p.rows});
  p.draws = check_table(call, Use::kRead, "draws", draws, {PackParams::kDrawFields, p.rows});
  p.dtype = logits.dtype;
  p.out = rows_of(out), p.logits = rows_of(logits);
  p.penalties = rows_of(penalties), p.prompt_lengths = elements_of(prompt_lengths);
  call.run(p);
}

void accept(const Context& context, const Tensor& counts, const Tensor& moves, const TextTensors& texts,
            const Tensor& entries, const Tensor& picks, const Tensor& draws, const Tensor& logit_offsets) {
  Call call("accept", context, "texts", texts.tokens);
  AcceptParams p{};
  p.texts = check_texts(call, Use::kWrite, texts);
  p.entries = check_entries(call, entries);
  p.counts = check_table(call, Use::kWrite, "counts", counts, {2, p.entries.count});
  p.moves = check_table(call, Use::kWrite, "moves", moves, {p.entries.count, kAny});
  p.draws = check_table(call, Use::kRead, "draws", draws, {PackParams::kDrawFields, kAny});
  call.input("picks", picks).dtype(DType::kInt32).shape({p.draws.width});
  p.picks = elements_of(picks);
  p.logit_offsets = declare(call, Use::kRead, "logit_offsets", logit_offsets, {p.entries.count + 1});
  call.run(p);
}

}  // namespace samebits::rounds
