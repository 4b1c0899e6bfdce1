// Passes requests from the connections' threads to the one thread that runs the engine, and their
// tokens back.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>

#include "infer/engine.h"
#include "infer/incremental_detokenizer.h"
#include "serve/request.h"

namespace megalith {

// What one choice has gained.
struct ChoiceUpdate {
  enum Finish { kNotYet, kEndToken, kStopString, kLength };

  std::string text;
  std::vector<int32_t> ids;
  // If they were asked for: one for each of `ids`, after any for an echoed prompt.
  std::vector<LogProbs> log_probs;
  Finish finish = kNotYet;
};

// A request in flight, with a sequence for each of its choices.
class Ticket {
 public:
  Ticket(ApiRequest request, const ServedModel& model);

  const ApiRequest& request() const { return request_; }

  // Returns an update for each choice, or none after a moment with no news. Unless the request
  // streams, there is news only when all have finished. Throws ApiError if the request has failed.
  std::vector<ChoiceUpdate> wait();
  void cancel() { is_cancelled_ = true; }

 private:
  friend class Scheduler;

  struct Sequence {
    Request request;
    IncrementalDetokenizer detokenizer;
    std::set<int32_t> said;
    int64_t new_tokens = 0;
    size_t text_sent = 0, log_probs_sent = 0;
    ChoiceUpdate::Finish finish = ChoiceUpdate::kNotYet;
  };

  void start(Engine& engine);
  ChoiceUpdate::Finish take(Sequence& sequence, int32_t id) const;
  void publish(int64_t choice, std::optional<int32_t> id);
  void end(int64_t choice, Ending ending);
  void fail(const ApiError& error);

  const ApiRequest request_;
  const ServedModel& model_;
  std::deque<Sequence> sequences_;  // Only the engine's thread uses these.
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<int64_t> unfinished_;

  std::mutex mutex_;  // For the rest.
  std::condition_variable changed_;
  std::vector<ChoiceUpdate> updates_;
  bool has_news_ = false;
  std::optional<ApiError> error_;
};

class Scheduler {
 public:
  // `max_waiting` limits the sequences beyond those that the decoder has slots for.
  Scheduler(Decoder& decoder, int64_t max_waiting)
      : engine_(decoder), capacity_(decoder.cache().slots() + max_waiting) {}

  // For any thread. It throws ApiError if the queue is full or the server is stopping.
  void submit(std::shared_ptr<Ticket> ticket);

  // The rest are for the engine's thread. step() runs one pass, or waits a moment for work.
  void step();
  void refuse_new(const ApiError& why);
  void fail_all(const ApiError& why);

 private:
  Engine engine_;
  int64_t capacity_;
  std::mutex mutex_;  // For the rest.
  std::condition_variable arrived_;
  std::list<std::shared_ptr<Ticket>> tickets_;
  std::optional<ApiError> closed_;
};

}  // namespace megalith
