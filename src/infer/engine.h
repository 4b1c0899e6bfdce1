// The generation engine, with continuous batching. Requests may come and go between any two steps.
// Older requests have priority. When the pages run out, the youngest is preempted, and is prefilled
// again once pages are free. So the cache's size changes the speed and not the text.
// Requests that begin alike share the pages of that prefix, which is read only once.
#pragma once

#include <deque>
#include <functional>

#include "model/cache/decoder.h"

namespace megalith {

// Why a request ended. None of these affects any other request.
enum class Ending {
  kDone,  // Its `step` returned false.
  kCancelled,
  kCacheFull,  // It filled the whole cache, or its slot, by itself.
  kNotFinite,  // The model gave it a logit that is NaN or infinite.
};

// What a command reports for Ending::kNotFinite.
[[noreturn]] void fail_on_logits();

// One sequence: its tokens so far, its settings, and callbacks for its progress. The callbacks must
// not call the engine.
struct Request {
  std::vector<int32_t> ids;
  Sampling sampling;
  RandomKey key;  // For sampling. Its step counts the new tokens.
  // Is called with the sampled token and its logits, which are on the device. It appends a token to
  // `ids` and returns true, or returns false to end the request.
  std::function<bool(int32_t drawn, ConstTensor logits)> step;
  std::function<void(Ending, const Compression&)> end;  // Is called once.
};

// Tokens and seconds of prefill and of decoding. A pass that mixes the two divides its time in
// proportion to their tokens.
struct Throughput {
  struct Phase {
    int64_t tokens = 0;
    double seconds = 0;

    double per_second() const { return seconds > 0 ? double(tokens) / seconds : 0; }
  };
  Phase prompt, decoding;
};

// Schedules requests into a Decoder's passes. The last request to end stays in the cache, and the
// next reuses the prefix that they share. So the weights must not change while an engine lives.
class Engine {
 public:
  explicit Engine(Decoder& decoder) : decoder_(decoder), cache_(decoder.cache()) {}

  // The request must have a token, and must live until it has ended.
  void submit(Request& request) { waiting_.push_back(&request); }
  // Runs one pass, in which each running request reads some of its prompt or gains a token.
  void step();
  // Ends a request now, and frees its place. Does nothing if it has ended already.
  void cancel(Request& request);

  bool is_idle() const { return waiting_.empty() && running_.empty(); }
  const Throughput& throughput() const { return throughput_; }

 private:
  struct Running {
    Request* request;
    int slot;
    bool decodes = false;  // Whether its prefill is done.
  };
  // The first tokens of a running request, which a new one could share.
  struct Prefix {
    int slot = 0;
    int64_t tokens = 0;
    bool is_cached = true;
  };

  int64_t unread(const Running& running) const;
  Prefix longest_prefix(const Request& request) const;
  bool has_room(int64_t tokens) const;
  void admit();
  int64_t reserve(size_t index, int64_t count);
  void retire(int slot, Ending ending);

  Decoder& decoder_;
  KvCache& cache_;
  std::deque<Request*> waiting_;
  std::vector<Running> running_;  // The oldest first.
  std::vector<int32_t> left_;     // The tokens that the last request left in the cache.
  int left_slot_ = 0;             // The slot that holds them.
  Throughput throughput_;
};

}  // namespace megalith
