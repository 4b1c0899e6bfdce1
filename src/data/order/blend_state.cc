#include "data/order/blend_state.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/progress.h"

namespace megalith {
namespace {

constexpr size_t kLanes = 8, kMostRecent = 1 << 18;

}  // namespace

size_t BlendState::active() const {
  return std::ranges::count_if(sources, [](const Source& source) { return source.share > 0; });
}

const BlendState::Source* BlendState::find(const std::string& id) const {
  const auto found = std::ranges::find(sources, id, &Source::id);
  return found == sources.end() ? nullptr : &*found;
}

bool BlendState::has_same_blend(const BlendState& other) const {
  return std::ranges::equal(std::span(sources).first(active()),
                            std::span(other.sources).first(other.active()),
                            [](const Source& a, const Source& b) {
                              return a.id == b.id && std::abs(a.share - b.share) < 1e-12;
                            });
}

BlendState BlendState::followed_by(BlendState blend) const {
  blend.start = blend.next = next;
  blend.period = 0;
  blend.plain_passes = plain_passes;
  for (const Source& known : sources) {
    auto same = std::ranges::find(blend.sources, known.id, &Source::id);
    if (same == blend.sources.end()) same = blend.sources.insert(same, {known.id});
    *same = {known.id, same->share, known.planned, known.earlier + known.taken};
  }
  return blend;
}

BlendCursor::BlendCursor(BlendState state) : state_(std::move(state)) {
  for (size_t i = 0, count = state_.active(); i < count; ++i)
    shares_.push_back(state_.sources[i].share);
  counts_.resize(round_up(std::ssize(shares_), kLanes), INFINITY);  // The padding is never picked.
  shares_.resize(counts_.size());
  recount();
}

// A period takes exactly its share of each source.
void BlendCursor::recount() {
  const int64_t done = state_.next - state_.start;
  const int64_t periods = state_.period > 0 ? done / state_.period : 0;
  for (size_t i = 0; i < shares_.size() && shares_[i] > 0; ++i)
    counts_[i] = double(state_.sources[i].taken -
                        periods * std::llround(shares_[i] * double(state_.period)));
}

void BlendCursor::advance() {
  int64_t step = state_.next - state_.start;
  if (state_.period > 0 && (step %= state_.period) == 0) recount();
  const auto lag = [&, samples = double(std::max<int64_t>(step, 1))](size_t source) {
    return shares_[source] * samples - counts_[source];
  };
  std::array<double, kLanes> most;
  most.fill(-INFINITY);
  for (size_t first = 0; first < shares_.size(); first += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane)
      most[lane] = std::max(lag(first + lane), most[lane]);
  }
  // A tie goes to the first source.
  const double largest = std::ranges::max(most);
  size_t chosen = shares_.size();
  for (size_t lane = 0; lane < kLanes; ++lane) {
    for (size_t source = lane; most[lane] == largest && source < chosen; source += kLanes) {
      if (lag(source) == largest) chosen = source;
    }
  }
  ++counts_[chosen];
  ++state_.sources[chosen].taken;
  ++state_.next;
  recent_.push_back(int32_t(chosen));
  if (recent_.size() > kMostRecent) recent_.pop_front();
}

const BlendState& BlendCursor::seek(int64_t index) {
  MEGALITH_CHECK(index >= state_.start);
  if (shares_[1] == 0) {
    state_.next = index;
    state_.sources[0].taken = index - state_.start;
  } else if (state_.next - index > std::ssize(recent_)) {
    state_.next = state_.start;
    for (BlendState::Source& source : state_.sources) source.taken = 0;
    recent_.clear();
    recount();
  } else if (state_.next > index) {
    for (; state_.next > index; --state_.next, recent_.pop_back())
      --state_.sources[recent_.back()].taken;
    recount();
  }
  // Another trainer's checkpoint has no counts, so its blend is played from the start.
  if (const int64_t first = state_.next; index - first > int64_t(kMostRecent)) {
    Progress progress("finding the place in the blend, at sample", index, {.start = first});
    for (; state_.next < index; advance()) {
      if (state_.next % 4096 == 0) progress.update(state_.next);
    }
  }
  while (state_.next < index) advance();
  return state_;
}

BlendCursor::Pick BlendCursor::pick(int64_t index) {
  seek(index);
  advance();
  const BlendState::Source& source = state_.sources[recent_.back()];
  return {size_t(recent_.back()), source.earlier + source.taken - 1};
}

}  // namespace megalith
