// The checks on MLA's cache, which reading and writing it share.
#pragma once

#include "ops/cache/checks.h"
#include "ops/mla/latent_cache.h"
#include "samebits/mla.h"

namespace samebits {

struct LatentNames {
  const char *kv = "kv_cache", *scale = "kv_scale", *rotary = "rope_cache";
};

// What the cache is used with.
struct LatentRows {
  DType dtype;
  int64_t content_columns, rotary_columns;
};

// Why a key of `key_dim` columns, whose first `value_dim` are the value, is unsupported; or an empty string.
std::string why_invalid_latent(int64_t key_dim, int64_t value_dim);

LatentView check_latent_cache(Call& call, const LatentCache& cache, const LatentNames& names, const LatentRows& rows,
                              CacheUse use);

// The view that turns positions into places. `sequences` is Shape::kAny for a call that addresses the pool by slot.
CacheView check_latent_pool(Call& call, const Tensor& kv, const OptionalTensor& block_table, int64_t sequences);

}  // namespace samebits
