#include "train/pipeline/executor.h"

#include "base/os/interrupt.h"

namespace megalith {

Schedule schedule_for(const ModelSpec& spec, const Layout& layout, int stage, int micro_batches,
                      bool backward) {
  ModelSpec bare = spec;
  bare.blocks.clear();
  // The head's cost in units of one block. In training it runs both its passes in backward().
  const double head = training_flops_per_token(bare, 1) * double(spec.layers()) /
                      (training_flops_per_token(spec, 1) - training_flops_per_token(bare, 1));
  const int units = int(spec.layers()) + 2;
  ScheduleRequest request{layout.pipeline, stage, {}, micro_batches, backward};
  for (int chunk = 0; chunk < layout.chunks(); ++chunk) {
    constexpr double kLeast = 0.01;
    const Span span = layout.units_of(chunk, units);
    const double blocks = std::max(kLeast, double(span.within({1, units - 1}).size()));
    // Equal times keep a forward-only pipeline from running ahead and holding many outputs.
    request.chunks.push_back(
        {backward ? blocks : 1, 2 * blocks + (span.end == units ? 3 * head : 0)});
  }
  return make_schedule(request);
}

PipelineExecutor::PipelineExecutor(const Model& model, ShardedState& shards, const Work& work)
    : model_(model),
      shards_(shards),
      work_(work),
      queue_(model.workspace().queue()),
      arena_(model.workspace().activations),
      scope_(arena_),
      ports_(work.ports),
      slots_(work.slots) {
  MEGALITH_CHECK(work.schedule.slots <= work.slots && work.schedule.ports <= work.ports);
  const Layout& layout = model.mesh().layout();
  const int stage = model.mesh().place().stage.index;
  const auto stream = [&] { return model.take_hidden_states(work.tokens(0), arena_); };
  for (Port& port : ports_) {
    const bool receives = stage > 0 || layout.chunks() > layout.pipeline;
    port = {.in = receives ? stream() : Tensor(),
            .out = stream(),
            .spare = stream(),
            .shared_in = receives ? model.take_shared(work.tokens(0), arena_) : Tensor(),
            .shared_out = model.take_shared(work.tokens(0), arena_)};
  }
  first_slot_ = arena_.used();
  for (int chunk = stage; chunk < layout.chunks(); chunk += layout.pipeline) {
    const Arena::Scope scope(arena_);
    lay_out({Action::kForward, chunk, 0}, ports_[0], /*upload=*/false);
    slot_bytes_ = std::max(slot_bytes_, arena_.used() - first_slot_);
  }
  arena_.take(DType::kU8, work.slots * slot_bytes_);
}

bool PipelineExecutor::run() {
  const bool alone = model_.mesh().all().size() == 1;
  for (const Action& action : work_.schedule.actions) {
    if (action.kind == Action::kForward) {
      if (alone && action.micro_batch > 0 && interrupt_signal()) return false;
      forward(action);
    } else if (action.kind == Action::kBackward) {
      backward(action);
    } else {
      exchange(action);
    }
  }
  for (Port& port : ports_) port.exchange.join(queue_);
  return true;
}

PipelineExecutor::Slot PipelineExecutor::lay_out(const Action& action, const Port& port,
                                                 bool upload) const {
  Slot slot{work_.batch(action.micro_batch, arena_, upload)};
  slot.batch.shared = model_.take_shared(slot.batch.size(), arena_);
  const int head = model_.head_index();
  const Span units = model_.mesh().layout().units_of(action.chunk, model_.units());
  const int64_t first_block = std::max<int64_t>(units.first, 1);
  const int64_t last_writer = std::min<int64_t>(units.end, head) - 1;

  Tensor x = action.chunk > 0 ? fitted(port.in, action) : Tensor();
  for (int unit = int(units.first); unit < units.end; ++unit) {
    Tensor y;
    if (unit == units.end - 1 || !work_.backward) {
      y = fitted((last_writer - unit) % 2 == 0 ? port.out : port.spare, action);
    } else {
      y = model_.take_hidden_states(slot.batch.size(), arena_);
    }
    const bool kept = work_.backward && unit != head && unit >= first_block + work_.recomputed;
    slot.calls.push_back({unit, x, y, arena_.used(), kept});
    if (kept) {
      model_.call(unit, slot.batch, arena_,
                  [](const Unit& kind, const Pass& pass) { kind.reserve_activations(pass); });
    }
    x = y;
  }
  return slot;
}

// A step's last micro-batch may be short.
Tensor PipelineExecutor::fitted(Tensor stream, const Action& action) const {
  return stream.slice(0, stream.rows() * work_.tokens(action.micro_batch) / work_.tokens(0));
}

template <typename Body>
void PipelineExecutor::call(const Slot& slot, const Call& call, const Body& body) const {
  // With one slot, the memory above a call's mark is either not yet written or no longer needed.
  arena_.rewind(call.kept || work_.slots == 1 ? call.mark
                                              : first_slot_ + work_.slots * slot_bytes_);
  model_.call(call.unit, slot.batch, arena_, body);
}

void PipelineExecutor::add_results(const Batch& batch) const {
  queue_.run(op::Sum{batch.losses, work_.loss});
  if (batch.correct) queue_.run(op::Sum{batch.correct, work_.accuracy});
  if (work_.on_scored) work_.on_scored(batch);
}

void PipelineExecutor::forward(const Action& action) {
  Port& port = ports_[action.port];
  arena_.rewind(first_slot_ + action.slot * slot_bytes_);
  const Slot& slot = slots_[action.slot] = lay_out(action, port, /*upload=*/true);
  const int head = model_.head_index(), last = slot.calls.back().unit;

  shards_.weights.prefetch(slot.calls.front().unit);
  port.exchange.join(queue_);
  const Tensor shared = slot.batch.shared;
  // The first stage clears it, since it sends on columns that no unit has written yet.
  if (shared) {
    queue_.run(action.chunk > 0 ? Op(op::Copy{fitted(port.shared_in, action), shared})
                                : op::Fill{shared});
  }
  for (const Call& c : slot.calls) {
    if (c.unit == head && work_.backward) break;
    shards_.weights.acquire(c.unit);
    if (c.unit < last) shards_.weights.prefetch(c.unit + 1);
    call(slot, c, [&](const Unit& unit, const Pass& pass) { unit.forward(pass, c.x, c.y); });
    if (c.unit == head) add_results(slot.batch);
  }
  port.leaving = fitted(port.out, action);
  if (shared && last < head) queue_.run(op::Copy{shared, fitted(port.shared_out, action)});
}

void PipelineExecutor::backward(const Action& action) {
  Port& port = ports_[action.port];
  Slot& slot = slots_[action.slot];
  const int head = model_.head_index(), first = slot.calls.front().unit;
  const int first_with_weights = model_.spec().per_layer_size > 0 ? 0 : 1;
  Tensor dy = fitted(port.out, action), dx = fitted(port.spare, action);

  shards_.weights.prefetch(slot.calls.back().unit);
  port.exchange.join(queue_);
  if (slot.batch.shared) {
    slot.batch.d_shared = fitted(port.shared_out, action);
    if (slot.calls.back().unit == head) queue_.run(op::Fill{slot.batch.d_shared});
  }
  for (auto c = slot.calls.rbegin(); c != slot.calls.rend(); ++c) {
    if (c->unit >= first_with_weights) shards_.weights.acquire(c->unit);
    if (c->unit > std::max(first, first_with_weights)) shards_.weights.prefetch(c->unit - 1);
    if (!c->kept && c->unit > 0 && c->unit < head) {  // Recompute; dx takes the unused output.
      call(slot, *c, [&](const Unit& unit, const Pass& pass) { unit.forward(pass, c->x, dx); });
    }
    shards_.gradients.begin(c->unit);
    if (c->unit > first) shards_.gradients.prefetch(c->unit - 1);
    call(slot, *c, [&](const Unit& unit, const Pass& pass) { unit.backward(pass, c->x, dy, dx); });
    shards_.gradients.end(c->unit, action.micro_batch == work_.micro_batches - 1);
    if (c->unit == head) add_results(slot.batch);
    std::swap(dy, dx);
  }
  port.leaving = dy;
}

// A group's exchanges run in order, so a port's earlier one is over before this one starts.
void PipelineExecutor::exchange(const Action& action) {
  Group& stages = model_.mesh().pipeline();
  Port& port = ports_[action.port];
  const int next = (stages.rank() + 1) % stages.size();
  const int previous = (stages.rank() + stages.size() - 1) % stages.size();
  const auto start = [&](Tensor in, Tensor out, Tensor leaving) {
    collective::SendRecv exchange;
    if (action.kind == Action::kReceiveInput) {
      exchange = {.in = fitted(in, action), .from = previous};
    } else if (action.kind == Action::kReceiveGradient) {
      exchange = {.in = fitted(out, action), .from = next};
    } else {
      exchange = {.out = leaving, .to = action.kind == Action::kSendOutput ? next : previous};
    }
    port.exchange = stages.start(exchange, queue_);
  };
  start(port.in, port.out, port.leaving);
  if (port.shared_out) start(port.shared_in, port.shared_out, fitted(port.shared_out, action));
}

}  // namespace megalith
