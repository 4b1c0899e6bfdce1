#include "model/cache/page_layout.h"

#include <numeric>

namespace megalith {

PageLayout::PageLayout(const ModelSpec& spec) {
  for (const LayerSpec& layer : spec.blocks) {
    if (!layer.delta_net) width = std::lcm(width, layer.attention.heads.size);
  }
  std::map<int64_t, size_t> last_group;  // By head size.
  for (const LayerSpec& layer : spec.blocks) {
    const AttentionSpec& attention = layer.attention;
    first_head.push_back(attention.kv_source ? first_head[*attention.kv_source] : heads);
    if (layer.delta_net || attention.kv_source) continue;
    const int64_t per_block = width / attention.heads.size;
    for (const int64_t end = heads + attention.heads.kv; heads < end; ++heads) {
      size_t& last = last_group.try_emplace(attention.heads.size, groups.size()).first->second;
      if (last == groups.size() || std::ssize(groups[last].heads) == per_block) {
        last = groups.size();
        groups.push_back({.per_block = per_block});
      }
      groups[last].heads.push_back(heads);
    }
  }
}

}  // namespace megalith
