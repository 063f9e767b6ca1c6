#pragma once

#include <stdexcept>

#include "samebits/export.h"

namespace samebits {

// What every op throws. The message names the op, the argument, what was needed and what came. An op that refuses its
// arguments has written nothing.
class SAMEBITS_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace samebits
