// One op call on the host: its argument checks, its workspace and its launch.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>

#include "core/backends.h"
#include "core/device.h"
#include "samebits/context.h"
#include "samebits/error.h"
#include "samebits/tensor.h"

namespace samebits {

// Sizes, where kAny matches every size.
struct Shape {
  static constexpr int64_t kAny = -1;
  int rank = 0;
  int64_t sizes[kMaxRank + 1] = {};

  Shape(std::initializer_list<int64_t> list);
  explicit Shape(const Tensor& tensor);
  Shape without_last() const;
  Shape with_last(int64_t size) const;
  bool matches(const Tensor& tensor) const;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);

template <class... Parts>
std::string join_text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

class Call;

// The checks on one tensor argument. Each throws, or returns the argument for the next check.
class Argument {
 public:
  const Argument& dtype(std::initializer_list<DType> allowed) const;
  const Argument& dtype(DType needed) const { return dtype({needed}); }
  const Argument& floating() const { return dtype({DType::kFloat16, DType::kBFloat16, DType::kFloat32}); }
  const Argument& index() const { return dtype({DType::kInt32, DType::kInt64}); }
  const Argument& shape(const Shape& needed) const;
  const Argument& shape_either(const Shape& one, const Shape& other) const;
  const Argument& rank(int needed, const char* layout) const;
  const Argument& min_rank(int least) const;
  const Argument& dense_rows() const;  // a last stride of 1
  const Argument& aligned(int bytes) const;
  // The dtype and shape of `other`, with a last stride of 1.
  const Argument& like(const Tensor& other) const { return dtype(other.dtype).shape(Shape(other)).dense_rows(); }

 private:
  friend class Call;
  const Call* call_;
  const char* name_;
  const Tensor* tensor_;  // null for an absent optional, which passes every check
  bool written_;
};

class Call {
 public:
  // `lead` decides the device. Throws if the kernels cannot run there.
  Call(const char* op, const Context& context, const char* lead_name, const Tensor& lead);
  Call(const Call&) = delete;

  // Every tensor must be declared through one of these, and must outlive the call.
  const Argument& input(const char* name, const Tensor& tensor) { return declare(name, &tensor, false); }
  const Argument& output(const char* name, const Tensor& tensor) { return declare(name, &tensor, true); }
  const Argument& input(const char* name, const OptionalTensor& t) { return declare(name, t ? &*t : nullptr, false); }
  const Argument& output(const char* name, const OptionalTensor& t) { return declare(name, t ? &*t : nullptr, true); }

  // Lets this output be exactly the same view as one of the inputs.
  void allow_in_place(const Tensor& output) { in_place_ = &output; }

  // The caller's workspace, checked; or, if none was passed, memory from the context.
  void* workspace(const OptionalTensor& given, int64_t bytes);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(join_text(op_, ": ", parts...));
  }
  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) fail(parts...);
  }
  // `count`, as an int. `what` reads like "x's row count".
  int at_most(const char* what, int64_t count, int limit) const;

  const Context& context() const { return context_; }
  const DeviceFacts& facts() const { return target_->facts; }

  // Checks that no output overlaps another argument, then runs the kernel unless every output is empty.
  template <class Params>
  void run(const Params& params) const {
    check_overlap();
    if (!has_work()) return;
    if (device_.is_cuda()) {
      if constexpr (kBuiltWithCuda) {
        const DeviceCode& code = target_->code;
        launch(cuda::Backend{context_.stream, device_.index, facts().sm_count, code.sm >= 90, code.has_wgmma}, params);
      }
    } else if (const cpu::Isa isa = cpu_isa(); isa == cpu::Isa::kPortable) {
      launch(cpu::Backend<cpu::Isa::kPortable>{context_}, params);
    } else if constexpr (kBuiltForX86) {
      isa == cpu::Isa::kAvx2 ? launch(cpu::Backend<cpu::Isa::kAvx2>{context_}, params)
                             : launch(cpu::Backend<cpu::Isa::kAvx512>{context_, isa == cpu::Isa::kAvx512Bf16}, params);
    }
  }

 private:
  static constexpr int kMaxArguments = 72;  // merge_attention has the most

  const Argument& declare(const char* name, const Tensor* tensor, bool written);
  void check_overlap() const;
  bool has_work() const;

  const char* op_;
  const Context& context_;
  const char* lead_name_;
  Device device_;
  const Target* target_;
  const Tensor* in_place_ = nullptr;
  Argument arguments_[kMaxArguments];
  int count_ = 0;
};

}  // namespace samebits
