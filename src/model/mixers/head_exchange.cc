#include "model/mixers/head_exchange.h"

namespace megalith {
namespace {

// Calls move(columns of `own`, columns of `packed`, whether an earlier rank has them too) for each
// rank's share of each section. `packed` has each rank's shares in turn, for the tokens of `own`.
template <typename Own, typename Move>
void for_each_share(int ranks, std::span<const Section> sections, Own own, Tensor packed,
                    const Move& move) {
  for (Partition rank{0, ranks}; rank.index < ranks; ++rank.index) {
    for (int64_t in_own = 0, in_packed = 0; const Section& section : sections) {
      const Partition shard = section.shard_of(rank);
      const int64_t size = shard.size(section.rows);
      move({own, in_own + shard.first(section.rows), 1, size},
           {packed.part(rank), in_packed, 1, size}, rank.index % (ranks / shard.count) != 0);
      in_own += section.rows;
      in_packed += size;
    }
  }
}

}  // namespace

void exchange_to_heads(const Pass& pass, std::span<const Section> sections, ConstTensor x,
                       Tensor out) {
  const Arena::Scope scope(pass.scratch);
  const Tensor packed = pass.scratch.take_like(out);
  for_each_share(pass.context().count, sections, x, packed,
                 [&](ConstHeadColumns from, HeadColumns to, bool) {
                   pass.run(op::Scale{from, to});
                 });
  pass.mesh.context().run(collective::AllToAll{packed, out}, pass.queue);
}

void exchange_to_tokens(const Pass& pass, std::span<const Section> sections, ConstTensor x,
                        Tensor out) {
  const Arena::Scope scope(pass.scratch);
  const Tensor packed = pass.scratch.take_like(x);
  pass.mesh.context().run(collective::AllToAll{x, packed}, pass.queue);
  for_each_share(pass.context().count, sections, out, packed,
                 [&](HeadColumns to, HeadColumns from, bool is_copy) {
                   pass.run(op::Scale{.x = from, .out = to, .accumulate = is_copy});
                 });
}

}  // namespace megalith
