// Which key heads of a model have pages in the KV cache, and how they share the pool.
// The pool is allocated in blocks of one size. If all heads have one size, a block is a page.
// Otherwise a block is divided into the pages of several heads of one size, which grow together.
#pragma once

#include "backend/ops/kv_cache.h"
#include "model/spec.h"

namespace megalith {

struct PageLayout {
  // Heads whose pages lie in the same blocks. A block has room for `per_block` of them.
  struct Group {
    std::vector<int64_t> heads;  // Their columns in the page table.
    int64_t per_block;
  };

  explicit PageLayout(const ModelSpec& spec);

  int64_t block_size() const { return 2 * PagedCache::kPage * width; }      // In elements.
  int64_t least_size() const { return std::ssize(groups) * block_size(); }  // For one token.

  int64_t width = 1;  // A multiple of every head size.
  int64_t heads = 0;
  std::vector<int64_t> first_head;  // By layer. One that uses another's keys uses its pages too.
  std::vector<Group> groups;
};

}  // namespace megalith
