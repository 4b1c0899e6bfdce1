#include "infer/engine.h"

#include <utility>

#include "base/progress.h"

namespace megalith {
namespace {

// The index of the first token that still lacks its log-probability, or else of the next token.
int64_t first_unscored(const Request& request) {
  return request.top > 0 ? request.first_scored + std::ssize(request.log_probs)
                         : std::ssize(request.ids);
}

// The token before that is read again in any case, for its logits.
int64_t reusable(const Request& request, std::span<const int32_t> cached) {
  const std::span<const int32_t> ids(request.ids.data(), first_unscored(request) - 1);
  return std::ranges::mismatch(ids, cached).in1 - ids.begin();
}

// False if the logits were not finite.
bool add_log_probs(Request& request, LogProbs log_probs) {
  log_probs.top.resize(std::min<size_t>(log_probs.top.size(), request.top));
  return !std::isnan(request.log_probs.emplace_back(std::move(log_probs)).value);
}

}  // namespace

void fail_on_logits() {
  throw Error(
      Status::kFailed, cause::kNonFiniteLoss,
      "the model's logits are not finite; its weights are damaged, or too large for --fp16");
}

Engine::Engine(Decoder& decoder) : decoder_(decoder), cache_(decoder.cache()) {
  for (int slot = 0; slot < cache_.slots(); ++slot) free_.push_back({slot});
}

Engine::Running& Engine::running_in(int slot) {
  return *std::ranges::find(running_, slot, &Running::slot);
}

int64_t Engine::unread(const Running& running) const {
  return std::ssize(running.request->ids) - cache_.tokens(running.slot);
}

Engine::Prefix Engine::longest_prefix(const Request& request) const {
  Prefix best;
  const auto consider = [&](int slot, std::span<const int32_t> ids) {
    const int64_t tokens = cache_.shareable(slot, std::ssize(request.ids), reusable(request, ids));
    const Prefix prefix{slot, tokens, tokens <= cache_.tokens(slot)};
    if (std::pair(prefix.tokens, prefix.is_cached) > std::pair(best.tokens, best.is_cached))
      best = prefix;
  };
  for (const Running& other : running_) consider(other.slot, other.request->ids);
  for (const Free& other : free_) consider(other.slot, other.ids);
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

// Frees the pages of the request that ended longest ago, if any still has some.
bool Engine::evict() {
  const auto oldest =
      std::ranges::find_if(free_, [](const Free& each) { return !each.ids.empty(); });
  if (oldest == free_.end()) return false;
  cache_.rewind(oldest->slot, 0);
  oldest->ids = {};
  return true;
}

// A request that continues most of a slot's tokens takes that slot, as a chat's next turn does.
int Engine::take_slot(const Request& request) {
  const auto chosen = std::ranges::max_element(free_, {}, [&](const Free& each) {
    const int64_t tokens = reusable(request, each.ids);
    return 2 * tokens >= std::ssize(each.ids) ? tokens : 0;
  });
  const int slot = chosen->slot;
  cache_.rewind(slot, reusable(request, chosen->ids));
  free_.erase(chosen);
  return slot;
}

// A request whose prefix another is still reading waits for that.
void Engine::admit() {
  while (!waiting_.empty() && !free_.empty()) {
    Request& request = *waiting_.front();
    const Prefix prefix = longest_prefix(request);
    if (!prefix.is_cached) return;
    if (!running_.empty() && !has_room(std::ssize(request.ids) - prefix.tokens)) {
      if (evict()) continue;
      return;
    }
    waiting_.pop_front();
    const int slot = take_slot(request);
    if (prefix.tokens > cache_.tokens(slot)) {
      cache_.rewind(slot, 0);
      cache_.share(prefix.slot, slot, prefix.tokens);
    }
    cache_.set_length(slot, std::ssize(request.ids));
    running_.push_back({&request, slot});
  }
}

// Returns how many of the `count` tokens have pages.
int64_t Engine::reserve(size_t index, int64_t count) {
  while (count > 0 && !cache_.reserve(running_[index].slot, count)) {
    if (evict()) continue;
    if (count > 1 || index + 1 == running_.size()) {
      count /= 2;
      continue;
    }
    cache_.rewind(running_.back().slot, 0);
    free_.push_front({running_.back().slot});
    waiting_.push_front(running_.back().request);
    running_.pop_back();
  }
  return count;
}

// The next pass's tokens, with their pages reserved.
std::vector<DecodeInput> Engine::schedule() {
  std::vector<DecodeInput> feeds;
  int64_t tokens_left = decoder_.max_tokens(), labels_left = decoder_.max_labels();
  for (size_t i = 0; i < running_.size(); ++i) {
    const int slot = running_[i].slot;
    const std::span<const int32_t> ids = running_[i].request->ids;
    cache_.set_length(slot, std::ssize(ids));
    const int64_t first = cache_.tokens(slot), unscored = first_unscored(*running_[i].request);
    int64_t end = std::min(std::ssize(ids), first + tokens_left);
    if (unscored + labels_left < std::ssize(ids)) end = std::min(end, unscored + labels_left - 1);
    end = first + reserve(i, end - first);
    if (end == first) continue;
    const int64_t labels = std::max<int64_t>(0, std::min(end + 1, std::ssize(ids)) - unscored);
    feeds.push_back({.slot = slot,
                     .tokens = ids.subspan(first, end - first),
                     .wants_logits = end == std::ssize(ids),
                     .labels = ids.subspan(unscored, labels)});
    tokens_left -= end - first;
    labels_left -= labels;
  }
  return feeds;
}

// Hands a pass's results to its requests, and returns the slots of those that have ended.
std::vector<std::pair<int, Ending>> Engine::deliver(std::span<const DecodeInput> feeds) {
  std::vector<std::pair<int, Ending>> ended;
  int64_t drawn = 0, label = std::ranges::count(feeds, true, &DecodeInput::wants_logits);
  for (const DecodeInput& feed : feeds) {
    Request& request = *running_in(feed.slot).request;
    bool is_finite = true;
    for (size_t i = 0; i < feed.labels.size(); ++i)
      is_finite &= add_log_probs(request, decoder_.log_probs(label++));
    const int64_t nth = std::exchange(drawn, drawn + feed.wants_logits);
    if (!is_finite || (feed.wants_logits && decoder_.token(nth) == op::Sample::kNotFinite)) {
      ended.emplace_back(feed.slot, Ending::kNotFinite);
    } else if (feed.wants_logits) {
      if (request.top > 0) add_log_probs(request, decoder_.log_probs(nth));
      if (!request.step(decoder_.token(nth), decoder_.logits(nth)))
        ended.emplace_back(feed.slot, Ending::kDone);
    }
  }
  return ended;
}

void Engine::step() {
  const Stopwatch clock;
  admit();
  if (running_.empty()) return;
  for (const Running& running : running_) {
    if (std::ssize(running.request->ids) > cache_.most_tokens())
      return retire(running.slot, Ending::kCacheFull);
  }
  const std::vector<DecodeInput> feeds = schedule();
  if (feeds.empty()) return retire(running_[0].slot, Ending::kCacheFull);

  std::vector<SamplingInput> draws;
  int64_t tokens = 0, decoded = 0, top = 0;
  for (const DecodeInput& feed : feeds) {
    Running& running = running_in(feed.slot);
    Request& request = *running.request;
    tokens += std::ssize(feed.tokens);
    decoded += running.decodes ? 1 : 0;
    top = std::max(top, request.top);
    if (!feed.wants_logits) continue;
    draws.push_back({request.sampling, request.ids, uniform(draw(request.key, 0, 0, 0)[0]),
                     request.bias.empty() ? nullptr : &request.bias});
    ++request.key.step;
    running.decodes = true;
  }
  decoder_.run(feeds, draws, top);
  const std::vector<std::pair<int, Ending>> ended = deliver(feeds);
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
  if (ending == Ending::kNotFinite) {
    cache_.rewind(slot, 0);
    free_.push_front({slot});
  } else {
    free_.push_back({slot, {request.ids.begin(), request.ids.begin() + cache_.tokens(slot)}});
  }
  request.end(ending, compression);
}

}  // namespace megalith
