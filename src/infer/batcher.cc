#include "infer/batcher.h"

#include <utility>

#include "base/progress.h"

namespace megalith {

void Batcher::run(std::span<Sequence* const> sequences) {
  waiting_.assign(sequences.begin(), sequences.end());
  while (!waiting_.empty() || !running_.empty()) {
    admit();
    pass();
  }
}

int64_t Batcher::unread(const Running& running) const {
  return std::ssize(running.sequence->ids) - cache_.tokens(running.slot);
}

// An estimate. It assumes that the sequence compresses as well as the oldest running one, and
// leaves every sequence one page to grow into.
bool Batcher::can_admit(const Sequence& sequence) const {
  const double compression = cache_.compression(running_[0].slot).overall();
  const auto pages = [&](int64_t tokens) {
    return cache_.blocks_for(std::llround(double(tokens) / compression) + 1);
  };
  int64_t wanted = pages(std::ssize(sequence.ids));
  for (const Running& running : running_) wanted += pages(unread(running));
  return wanted <= cache_.free_blocks();
}

void Batcher::admit() {
  while (!waiting_.empty() && std::ssize(running_) < cache_.slots() &&
         (running_.empty() || can_admit(*waiting_.front()))) {
    Sequence* sequence = waiting_.front();
    waiting_.pop_front();
    int slot = left_slot_;
    while (std::ranges::count(running_, slot, &Running::slot) > 0)
      slot = (slot + 1) % cache_.slots();
    // The last token is read again in any case, for its logits.
    const std::span<const int32_t> ids(sequence->ids.data(), sequence->ids.size() - 1);
    cache_.rewind(slot, std::ranges::mismatch(ids, left_).in1 - ids.begin());
    left_.clear();
    running_.push_back({sequence, slot});
  }
}

// Returns how many of the `count` tokens have pages.
int64_t Batcher::reserve(size_t index, int64_t count) {
  while (count > 0 && !cache_.reserve(running_[index].slot, count)) {
    if (count > 1 || index + 1 == running_.size()) {
      count /= 2;
      continue;
    }
    cache_.rewind(running_.back().slot, 0);
    waiting_.push_front(running_.back().sequence);
    running_.pop_back();
  }
  return count;
}

void Batcher::pass() {
  const Stopwatch clock;
  std::vector<DecodeInput> feeds;
  std::vector<Running*> answered;
  int64_t tokens = 0, decoded = 0;
  for (size_t i = 0; i < running_.size(); ++i) {
    cache_.set_length(running_[i].slot, std::ssize(running_[i].sequence->ids));
    const int64_t left = unread(running_[i]);
    const int64_t count = reserve(i, std::min(left, decoder_.max_tokens() - tokens));
    if (count == 0) continue;
    Running& running = running_[i];
    feeds.push_back({.slot = running.slot,
                     .tokens = std::span(running.sequence->ids).last(left).first(count),
                     .wants_logits = count == left});
    if (count == left) answered.push_back(&running);
    tokens += count;
    decoded += running.decodes ? 1 : 0;
  }
  if (feeds.empty()) return retire(running_[0].slot, /*cut_short=*/true);

  std::vector<SamplingInput> draws;
  for (Running* running : answered) {
    Sequence& sequence = *running->sequence;
    draws.push_back({sequence.ids, uniform(draw(sequence.key, 0, 0, 0)[0])});
    ++sequence.key.step;
    running->decodes = true;
  }
  decoder_.run(feeds, sampling_, draws);
  std::vector<int> ended;
  for (int64_t nth = 0; nth < std::ssize(answered); ++nth) {
    if (!answered[nth]->sequence->step(decoder_.token(nth), decoder_.logits(nth)))
      ended.push_back(answered[nth]->slot);
  }
  const double each = clock.seconds() / double(tokens);
  for (const auto& [phase, count] : {std::pair(&throughput_.decoding, decoded),
                                     std::pair(&throughput_.prompt, tokens - decoded)}) {
    phase->tokens += count;
    phase->seconds += each * double(count);
  }
  for (const int slot : ended) retire(slot, /*cut_short=*/false);
}

void Batcher::retire(int slot, bool cut_short) {
  const auto running = std::ranges::find(running_, slot, &Running::slot);
  Sequence& sequence = *running->sequence;
  running_.erase(running);
  const Compression compression = cache_.compression(slot);
  if (running_.empty() && waiting_.empty()) {
    left_.assign(sequence.ids.begin(), sequence.ids.begin() + cache_.tokens(slot));
    left_slot_ = slot;
  } else {
    cache_.rewind(slot, 0);
  }
  sequence.end(compression, cut_short);
}

}  // namespace megalith
