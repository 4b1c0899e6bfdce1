#include "infer/engine.h"

#include <utility>

#include "base/progress.h"

namespace megalith {
namespace {

// The last token is read again in any case, for its logits.
int64_t reusable(const Request& request, std::span<const int32_t> cached) {
  const std::span<const int32_t> ids(request.ids.data(), request.ids.size() - 1);
  return std::ranges::mismatch(ids, cached).in1 - ids.begin();
}

}  // namespace

void fail_on_logits() {
  throw Error(
      Status::kFailed, cause::kNonFiniteLoss,
      "the model's logits are not finite; its weights are damaged, or too large for --fp16");
}

int64_t Engine::unread(const Running& running) const {
  return std::ssize(running.request->ids) - cache_.tokens(running.slot);
}

Engine::Prefix Engine::longest_prefix(const Request& request) const {
  Prefix best;
  for (const Running& other : running_) {
    const int64_t tokens = cache_.shareable(other.slot, std::ssize(request.ids),
                                            reusable(request, other.request->ids));
    const Prefix prefix{other.slot, tokens, tokens <= cache_.tokens(other.slot)};
    if (std::pair(prefix.tokens, prefix.is_cached) > std::pair(best.tokens, best.is_cached))
      best = prefix;
  }
  return best;
}

// An estimate. It assumes that the tokens compress as well as the oldest running request's, and
// leaves every request one page to grow into.
bool Engine::has_room(int64_t tokens) const {
  const double compression = cache_.compression(running_[0].slot).overall();
  const auto pages = [&](int64_t count) {
    return cache_.blocks_for(std::llround(double(count) / compression) + 1);
  };
  int64_t wanted = pages(tokens);
  for (const Running& running : running_) wanted += pages(unread(running));
  return wanted <= cache_.free_blocks();
}

// A request whose prefix another is still reading waits for that.
void Engine::admit() {
  while (!waiting_.empty() && std::ssize(running_) < cache_.slots()) {
    Request& request = *waiting_.front();
    const Prefix prefix = longest_prefix(request);
    if (!prefix.is_cached ||
        (!running_.empty() && !has_room(std::ssize(request.ids) - prefix.tokens)))
      return;
    waiting_.pop_front();
    int slot = left_slot_;
    while (std::ranges::count(running_, slot, &Running::slot) > 0)
      slot = (slot + 1) % cache_.slots();
    cache_.rewind(slot, reusable(request, std::exchange(left_, {})));
    if (prefix.tokens > 0) cache_.share(prefix.slot, slot, prefix.tokens);
    cache_.set_length(slot, std::ssize(request.ids));
    running_.push_back({&request, slot});
  }
}

// Returns how many of the `count` tokens have pages.
int64_t Engine::reserve(size_t index, int64_t count) {
  while (count > 0 && !cache_.reserve(running_[index].slot, count)) {
    if (count > 1 || index + 1 == running_.size()) {
      count /= 2;
      continue;
    }
    cache_.rewind(running_.back().slot, 0);
    waiting_.push_front(running_.back().request);
    running_.pop_back();
  }
  return count;
}

void Engine::step() {
  const Stopwatch clock;
  admit();
  if (running_.empty()) return;
  std::vector<DecodeInput> feeds;
  std::vector<size_t> answered;
  int64_t tokens = 0, decoded = 0;
  for (const Running& running : running_) {
    if (std::ssize(running.request->ids) > cache_.most_tokens())
      return retire(running.slot, Ending::kCacheFull);
  }
  for (size_t i = 0; i < running_.size(); ++i) {
    cache_.set_length(running_[i].slot, std::ssize(running_[i].request->ids));
    const int64_t left = unread(running_[i]);
    const int64_t count = reserve(i, std::min(left, decoder_.max_tokens() - tokens));
    if (count == 0) continue;
    feeds.push_back({.slot = running_[i].slot,
                     .tokens = std::span(running_[i].request->ids).last(left).first(count),
                     .wants_logits = count == left});
    if (count == left) answered.push_back(i);
    tokens += count;
    decoded += running_[i].decodes ? 1 : 0;
  }
  if (feeds.empty()) return retire(running_[0].slot, Ending::kCacheFull);

  std::vector<SamplingInput> draws;
  for (const size_t i : answered) {
    Request& request = *running_[i].request;
    draws.push_back({request.sampling, request.ids, uniform(draw(request.key, 0, 0, 0)[0])});
    ++request.key.step;
    running_[i].decodes = true;
  }
  decoder_.run(feeds, draws);
  std::vector<std::pair<int, Ending>> ended;
  for (int64_t nth = 0; nth < std::ssize(answered); ++nth) {
    const Running& running = running_[answered[nth]];
    if (decoder_.token(nth) == op::Sample::kNotFinite) {
      ended.emplace_back(running.slot, Ending::kNotFinite);
    } else if (!running.request->step(decoder_.token(nth), decoder_.logits(nth))) {
      ended.emplace_back(running.slot, Ending::kDone);
    }
  }
  const double each = clock.seconds() / double(tokens);
  for (const auto& [phase, count] : {std::pair(&throughput_.decoding, decoded),
                                     std::pair(&throughput_.prompt, tokens - decoded)}) {
    phase->tokens += count;
    phase->seconds += each * double(count);
  }
  for (const auto& [slot, ending] : ended) retire(slot, ending);
}

void Engine::cancel(Request& request) {
  if (std::erase(waiting_, &request) > 0) return request.end(Ending::kCancelled, {});
  const auto running = std::ranges::find(running_, &request, &Running::request);
  if (running != running_.end()) retire(running->slot, Ending::kCancelled);
}

void Engine::retire(int slot, Ending ending) {
  const auto running = std::ranges::find(running_, slot, &Running::slot);
  Request& request = *running->request;
  running_.erase(running);
  const Compression compression = cache_.compression(slot);
  if (is_idle() && ending != Ending::kNotFinite) {
    left_.assign(request.ids.begin(), request.ids.begin() + cache_.tokens(slot));
    left_slot_ = slot;
  } else {
    cache_.rewind(slot, 0);
  }
  request.end(ending, compression);
}

}  // namespace megalith
