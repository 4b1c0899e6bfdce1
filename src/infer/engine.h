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
  LogitBias bias;                                       // `step` may change it.

  // If `top` is not 0, `log_probs` gains an entry with that many alternatives for each token from
  // ids[first_scored] on. That of a sampled token is there before `step` is called.
  int64_t top = 0, first_scored = 1;
  std::vector<LogProbs> log_probs;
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

// Schedules requests into a Decoder's passes. A request that has ended stays in the cache until its
// slot or its pages are needed, and later ones reuse the prefix that they share with it. So the
// weights must not change while an engine lives.
class Engine {
 public:
  explicit Engine(Decoder& decoder);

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
  // A slot that no request runs in, and the tokens that its last one left in the cache.
  struct Free {
    int slot;
    std::vector<int32_t> ids;
  };
  // The first tokens of another request, which a new one could share.
  struct Prefix {
    int slot = 0;
    int64_t tokens = 0;
    bool is_cached = true;
  };

  int64_t unread(const Running& running) const;
  Prefix longest_prefix(const Request& request) const;
  bool has_room(int64_t tokens) const;
  bool evict();
  int take_slot(const Request& request);
  void admit();
  int64_t reserve(size_t index, int64_t count);
  std::vector<DecodeInput> schedule();
  std::vector<std::pair<int, Ending>> deliver(std::span<const DecodeInput> feeds);
  Running& running_in(int slot);
  void retire(int slot, Ending ending);

  Decoder& decoder_;
  KvCache& cache_;
  std::deque<Request*> waiting_;
  std::vector<Running> running_;  // The oldest first.
  std::deque<Free> free_;         // The empty ones first, and then the least recently used.
  Throughput throughput_;
};

}  // namespace megalith
