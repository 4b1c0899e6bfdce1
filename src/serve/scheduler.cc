#include "serve/scheduler.h"

#include <utility>

namespace megalith {
namespace {

constexpr std::chrono::milliseconds kBriefWait(100);

}  // namespace

Ticket::Ticket(ApiRequest request, const ServedModel& model)
    : request_(std::move(request)),
      model_(model),
      unfinished_(request_.choices()),
      updates_(request_.choices()) {}

// A choice's draws depend on the seed and on its number among its prompt's choices.
void Ticket::start(Engine& engine) {
  for (int64_t choice = 0; choice < request_.choices(); ++choice) {
    const std::vector<int32_t>& prompt = request_.prompt_of(choice);
    // An answer is a text of its own, but a completion continues its prompt.
    const bool is_continued = !request_.is_chat || !request_.forced_start.empty();
    Sequence& sequence = sequences_.emplace_back(Sequence{
        .detokenizer = {&model_.tokenizer, is_continued ? prompt : std::span<const int32_t>(),
                        request_.stops}});
    sequence.request = {
        .ids = prompt,
        .sampling = request_.sampling,
        .key = {.seed = uint32_t(request_.seed ^ request_.seed >> 32),
                .site = uint32_t(choice % request_.n)},
        .step =
            [this, &sequence, choice](int32_t drawn, ConstTensor) {
              sequence.finish = take(sequence, drawn);
              const bool goes_on = sequence.finish == ChoiceUpdate::kNotYet;
              if (request_.max_tokens == 0 && request_.top_logprobs)
                sequence.request.log_probs.pop_back();
              if (!goes_on) sequence.detokenizer.finish();
              publish(choice, request_.max_tokens > 0 ? std::optional(drawn) : std::nullopt);
              return goes_on;
            },
        .end = [this, choice](Ending ending, const Compression&) { end(choice, ending); },
        .bias = request_.bias,
        .top = request_.top_logprobs ? std::max<int64_t>(1, *request_.top_logprobs) : 0,
        .first_scored = request_.echo ? 1 : std::ssize(prompt)};
    engine.submit(sequence.request);
  }
}

ChoiceUpdate::Finish Ticket::take(Sequence& sequence, int32_t id) const {
  if (sequence.new_tokens++ == request_.max_tokens) return ChoiceUpdate::kLength;
  if (std::ranges::count(request_.end_tokens, id) > 0) return ChoiceUpdate::kEndToken;
  sequence.request.ids.push_back(id);
  if (request_.frequency_penalty != 0)
    sequence.request.bias[id] -= float(request_.frequency_penalty);
  if (request_.presence_penalty != 0 && sequence.said.insert(id).second)
    sequence.request.bias[id] -= float(request_.presence_penalty);
  if (!sequence.detokenizer.add(id)) return ChoiceUpdate::kStopString;
  const bool is_full = std::ssize(sequence.request.ids) > model_.context;
  return is_full || sequence.new_tokens == request_.max_tokens ? ChoiceUpdate::kLength
                                                               : ChoiceUpdate::kNotYet;
}

void Ticket::publish(int64_t choice, std::optional<int32_t> id) {
  Sequence& sequence = sequences_[choice];
  const std::string_view text = sequence.detokenizer.text();
  std::vector<LogProbs>& log_probs = sequence.request.log_probs;
  const std::lock_guard lock(mutex_);
  ChoiceUpdate& update = updates_[choice];
  update.text += text.substr(std::exchange(sequence.text_sent, text.size()));
  if (id) update.ids.push_back(*id);
  while (sequence.log_probs_sent < log_probs.size())
    update.log_probs.push_back(std::move(log_probs[sequence.log_probs_sent++]));
  update.finish = sequence.finish;
  unfinished_ -= sequence.finish != ChoiceUpdate::kNotYet;
  has_news_ = request_.stream || unfinished_ == 0;
  if (has_news_) changed_.notify_one();
}

void Ticket::end(int64_t choice, Ending ending) {
  Sequence& sequence = sequences_[choice];
  if (ending == Ending::kNotFinite)
    return fail(
        {500, "the model's logits are not finite; its weights are damaged, or too large for fp16"});
  if (ending != Ending::kCacheFull) return;
  if (sequence.new_tokens == 0) {
    return fail({400, "the prompt does not fit in the KV cache; shorten it, or raise --cache-size",
                 "context_length_exceeded"});
  }
  sequence.finish = ChoiceUpdate::kLength;
  sequence.detokenizer.finish();
  publish(choice, std::nullopt);
}

void Ticket::fail(const ApiError& error) {
  cancel();
  const std::lock_guard lock(mutex_);
  if (!error_) error_ = error;
  changed_.notify_one();
}

std::vector<ChoiceUpdate> Ticket::wait() {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, kBriefWait, [&] { return has_news_ || error_; })) return {};
  if (error_) throw ApiError(*error_);
  has_news_ = false;
  return std::exchange(updates_, std::vector<ChoiceUpdate>(updates_.size()));
}

// A request that is larger than the queue is taken when it has the server to itself.
void Scheduler::submit(std::shared_ptr<Ticket> ticket) {
  const std::lock_guard lock(mutex_);
  if (closed_) throw ApiError(*closed_);
  int64_t sequences = 0;
  for (const std::shared_ptr<Ticket>& other : tickets_) sequences += other->unfinished_;
  if (sequences > 0 && sequences + ticket->unfinished_ > capacity_)
    throw ApiError{429, "the server's queue is full; try again soon", "rate_limit_exceeded"};
  tickets_.push_back(std::move(ticket));
  arrived_.notify_one();
}

void Scheduler::step() {
  {
    std::unique_lock lock(mutex_);
    arrived_.wait_for(lock, kBriefWait, [&] { return !tickets_.empty(); });
    std::erase_if(tickets_, [&](const std::shared_ptr<Ticket>& ticket) {
      if (ticket->sequences_.empty()) ticket->start(engine_);
      if (!ticket->is_cancelled_) return ticket->unfinished_ == 0;
      for (Ticket::Sequence& sequence : ticket->sequences_) engine_.cancel(sequence.request);
      return true;
    });
  }
  engine_.step();
}

void Scheduler::refuse_new(const ApiError& why) {
  const std::lock_guard lock(mutex_);
  closed_ = why;
}

void Scheduler::fail_all(const ApiError& why) {
  refuse_new(why);
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Ticket>& ticket : tickets_) ticket->fail(why);
}

}  // namespace megalith
