#include "core/call.h"

#include <algorithm>

#include "core/overlap.h"
#include "core/tensor_views.h"

namespace samebits {

Shape::Shape(std::initializer_list<int64_t> list) {
  for (const int64_t size : list) sizes[rank++] = size;
}

Shape::Shape(const Tensor& tensor) : rank(tensor.rank) { std::copy_n(tensor.sizes, rank, sizes); }

Shape Shape::without_last() const {
  Shape shorter = *this;
  --shorter.rank;
  return shorter;
}

Shape Shape::with_last(int64_t size) const {
  Shape longer = *this;
  longer.sizes[longer.rank++] = size;
  return longer;
}

bool Shape::matches(const Tensor& tensor) const {
  return rank == tensor.rank && std::equal(sizes, sizes + rank, tensor.sizes, [](int64_t needed, int64_t size) {
           return needed == kAny || needed == size;
         });
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (int dim = 0; dim < shape.rank; ++dim) {
    stream << (dim ? ", " : "") << (shape.sizes[dim] == Shape::kAny ? "any" : std::to_string(shape.sizes[dim]));
  }
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << dtype_name(dtype); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

const Argument& Argument::dtype(std::initializer_list<DType> allowed) const {
  if (!tensor_ || std::find(allowed.begin(), allowed.end(), tensor_->dtype) != allowed.end()) return *this;
  std::string names;
  for (const DType* each = allowed.begin(); each != allowed.end(); ++each) {
    if (std::find(allowed.begin(), each, *each) == each) names += join_text(names.empty() ? "" : " or ", *each);
  }
  call_->fail(name_, " needs dtype ", names, ", got ", tensor_->dtype);
}

const Argument& Argument::shape(const Shape& needed) const {
  if (tensor_ && !needed.matches(*tensor_)) call_->fail(name_, " needs shape ", needed, ", got ", Shape(*tensor_));
  return *this;
}

const Argument& Argument::shape_either(const Shape& one, const Shape& other) const {
  if (tensor_ && !one.matches(*tensor_) && !other.matches(*tensor_)) {
    call_->fail(name_, " needs shape ", one, " or ", other, ", got ", Shape(*tensor_));
  }
  return *this;
}

const Argument& Argument::rank(int needed, const char* layout) const {
  if (tensor_ && tensor_->rank != needed) call_->fail(name_, " needs shape ", layout, ", got ", Shape(*tensor_));
  return *this;
}

const Argument& Argument::min_rank(int least) const {
  if (tensor_)
    call_->require(tensor_->rank >= least, name_, " needs ", least, " or more dimensions, got ", tensor_->rank);
  return *this;
}

const Argument& Argument::dense_rows() const {
  if (tensor_ && tensor_->rank > 0 && tensor_->size(-1) > 1 && tensor_->numel() > 0) {
    call_->require(tensor_->stride(-1) == 1, name_, " needs stride 1 in its last dimension, got ", tensor_->stride(-1));
  }
  return *this;
}

const Argument& Argument::aligned(int bytes) const {
  if (tensor_ && !rows_aligned(*tensor_, bytes)) {
    call_->fail(name_, " needs ", bytes, "-byte alignment, got a view whose address or strides break it");
  }
  return *this;
}

Call::Call(const char* op, const Context& context, const char* lead_name, const Tensor& lead)
    : op_(op), context_(context), lead_name_(lead_name), device_(lead.device) {
  try {
    target_ = &target_of(device_);
  } catch (const Error& error) {
    fail(error.what());
  }
  require(target_->problem.empty(), target_->problem);
}

const Argument& Call::declare(const char* name, const Tensor* tensor, bool written) {
  require(count_ < kMaxArguments, "too many tensor arguments");
  if (tensor) {
    require(tensor->rank <= kMaxRank, name, " needs at most ", kMaxRank, " dimensions, got ", tensor->rank);
    require(tensor->device == device_, name, " needs to be on ", device_, " like ", lead_name_, ", got ",
            tensor->device);
    require(!written || !overlaps_itself(*tensor), name, " is written, so it needs strides that do not overlap");
  }
  Argument& argument = arguments_[count_++];
  argument.call_ = this;
  argument.name_ = name;
  argument.tensor_ = tensor;
  argument.written_ = written;
  return argument;
}

void* Call::workspace(const OptionalTensor& given, int64_t bytes) {
  if (given) {
    output("workspace", given).dtype(DType::kUInt8).rank(1, "[bytes]").dense_rows().aligned(16);
    require(given->size(0) >= bytes, "workspace needs ", bytes, " bytes, got ", given->size(0));
    return given->data;
  }
  if (bytes == 0) return nullptr;
  require(context_.allocate != nullptr, "workspace needs ", bytes, " bytes, got none");
  return context_.allocate(bytes);
}

int Call::at_most(const char* what, int64_t count, int limit) const {
  require(count <= limit, what, " needs to be at most ", limit, ", got ", count);
  return static_cast<int>(count);
}

void Call::check_overlap() const {
  for (const Argument* a = arguments_; a != arguments_ + count_; ++a) {
    if (!a->tensor_ || !a->written_) continue;
    for (const Argument* b = arguments_; b != arguments_ + count_; ++b) {
      if (a == b || !b->tensor_ || !overlap(*a->tensor_, *b->tensor_)) continue;
      const bool in_place = a->tensor_ == in_place_ && !b->written_ && same_view(*a->tensor_, *b->tensor_);
      require(in_place, a->name_, " is written, so it needs memory of its own, but it overlaps ", b->name_);
    }
  }
}

// The first output is the op's result; the others are empty when it is.
bool Call::has_work() const {
  const auto result = std::find_if(arguments_, arguments_ + count_, [](const Argument& a) { return a.written_; });
  return result->tensor_->numel() > 0;
}

}  // namespace samebits
