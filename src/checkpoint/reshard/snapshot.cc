#include "checkpoint/reshard/snapshot.h"

namespace megalith {

Snapshot::Snapshot(const ParamStore& params, std::span<const Role> roles)
    : params_(params), copies_(params.table().buckets().size()) {
  const ParamTable& table = params.table();
  Workspace& workspace = params.workspace();
  for (const Bucket& bucket : params.buckets()) {
    if (!table.runs(bucket.layout->unit)) continue;  // The other end saves a tied weight.
    const Span mine = bucket.layout->part(table.replica_of(*bucket.layout));
    for (const Role wanted : roles) {
      const Role role = stored_role(*bucket.layout, wanted);
      LocalShard& copy = copies_[bucket.layout - table.buckets().data()][int(role)];
      if (copy.values || !bucket[role].values) continue;
      copy = {workspace.host.take_like(bucket[role].at(mine)), mine.first};
      moves_.push_back({bucket[role].at(mine), copy.values});
    }
  }
  // The pages are touched now, so that the first save is as quick as the others.
  if (!workspace.is_dry()) take();
}

void Snapshot::take() const {
  Queue& queue = params_.workspace().queue();
  for (const op::Copy& move : moves_) queue.run(move);
  queue.wait();
}

}  // namespace megalith
