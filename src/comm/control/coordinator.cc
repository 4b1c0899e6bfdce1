#include "comm/control/coordinator.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "base/log.h"

namespace megalith {
namespace {

constexpr double kTick = 0.05;
constexpr double kTimeToSayHello = 10;
constexpr size_t kMostStrangers = 128;

}  // namespace

Coordinator::Coordinator(const Rendezvous& rendezvous)
    : rendezvous_(rendezvous),
      listener_(listen_for_ranks(rendezvous)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      monitor_(rendezvous),
      ranks_(rendezvous.place.count),
      thread_(&Coordinator::serve, this) {}

Coordinator::~Coordinator() {
  closing_ = true;
  thread_.join();
}

void Coordinator::serve() {
  pthread_setname_np(pthread_self(), "coordinator");
  const double heartbeat = std::min(1.0, rendezvous_.timeout / 10);
  watch_socket(listener_, nullptr);
  for (double pinged_at = 0, checked_at = 0; !closing_;) {
    poll_sockets();
    if (monitor_.all_leaving()) return dismiss();
    // What follows visits every rank, so it runs by the clock and not for each message.
    const double now = clock_.now();
    if (now - checked_at < kTick / 2) continue;
    checked_at = now;
    sweep_callers();
    if (const auto failure = monitor_.verdict(now))
      return broadcast_message(failure->as(MessageKind::kStop));
    if (now - pinged_at >= (monitor_.has_fault() ? kTick : heartbeat)) {
      broadcast_message(Message(MessageKind::kPing));
      pinged_at = now;
    }
  }
}

// Lets the ranks close first. Closing our end could reset a connection before its last message is
// read.
void Coordinator::dismiss() {
  constexpr double kPatience = 3;
  broadcast_message(Message(MessageKind::kMayExit));
  const double until = clock_.now() + kPatience;
  while (connected_ > 0 && clock_.now() < until) {
    poll_sockets();
  }
}

// Events are edge-triggered: a socket is reported again only when more arrives, or it drains.
void Coordinator::watch_socket(const Descriptor& socket, Caller* caller) {
  epoll_event event{EPOLLIN | EPOLLOUT | EPOLLET, {.ptr = caller}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket.get(), &event) != 0 && caller)
    caller->gone = true;
}

void Coordinator::poll_sockets() {
  std::array<epoll_event, 256> events;
  const int count =
      epoll_wait(epoll_.get(), events.data(), events.size(), has_backlog_ ? 1 : int(kTick * 1000));
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    auto* caller = static_cast<Caller*>(event.data.ptr);
    has_backlog_ |= !caller;
    if (caller && !caller->gone) read_messages(*caller);
  }
  if (has_backlog_) accept_callers();
}

void Coordinator::sweep_callers() {
  const double now = clock_.now();
  // The list is in the order of arrival, so the oldest strangers go first.
  int64_t too_many = std::ssize(callers_) - std::ssize(ranks_) - int64_t(kMostStrangers);
  callers_.remove_if([&](Caller& caller) {
    if (!caller.gone && !caller.channel.ended().empty()) read_messages(caller);
    if (caller.rank < 0 && (too_many-- > 0 || now - caller.since > kTimeToSayHello))
      caller.gone = true;
    if (caller.gone) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, caller.channel.socket().get(), nullptr);
    return caller.gone;
  });
}

// Accepts a limited batch, so that a flood of connections cannot starve the ranks.
void Coordinator::accept_callers() {
  if (callers_.size() > ranks_.size() + kMostStrangers) sweep_callers();
  for (size_t i = 0; i < kMostStrangers / 2; ++i) {
    Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.get() < 0) {
      has_backlog_ = errno != EAGAIN;
      if (errno == EMFILE && !monitor_.complete()) {
        const Error error(Status::kRefused, cause::kNone,
                          "too many open files to let every rank in; raise `ulimit -Hn`");
        monitor_.hear(0, Failure::of(error).as(MessageKind::kAbort), clock_.now());
      }
      return;
    }
    callers_.push_back({Channel(std::move(socket)), clock_.now()});
    watch_socket(callers_.back().channel.socket(), &callers_.back());
    callers_.back().channel.send(Message(MessageKind::kGreeting, rendezvous_.id));
  }
}

void Coordinator::read_messages(Caller& caller) {
  while (const auto message = caller.channel.receive()) {
    if (caller.rank < 0) {
      if (message->kind == MessageKind::kHello) admit(caller, *message);
      caller.gone = caller.rank < 0;
      if (caller.gone) return;
    } else if (message->kind != MessageKind::kStoreValue) {
      monitor_.hear(caller.rank, *message, clock_.now());
    } else if (const size_t to = message->number(0); to < ranks_.size() && ranks_[to]) {
      ranks_[to]->channel.send(*message);
    }
  }
  caller.gone = !caller.channel.ended().empty();
  if (caller.gone && caller.rank >= 0) {
    ranks_[caller.rank] = nullptr;
    --connected_;
    monitor_.lose(caller.rank, caller.channel.ended(), clock_.now());
  }
}

void Coordinator::admit(Caller& caller, const Message& hello) {
  constexpr int kMostWarnings = 4;
  const Descriptor& socket = caller.channel.socket();
  if (const auto why = monitor_.admit(hello, clock_.now())) {
    const Error error(
        Status::kRefused, cause::kPortInUse,
        fmt::format("rank {} was turned away from port {} on {}: {}; give each job its own "
                    "--master-port, and each of its nodes the same --nnodes and --nproc-per-node "
                    "and its own --node-rank",
                    hello.number(2), port(), host_name(), *why));
    caller.channel.send(Failure::of(error).as(MessageKind::kStop));
    if (++rejected_ <= kMostWarnings) {
      warn_of("stray-process",
              "turned away a caller from {} that is rank {} of {} in some other job",
              remote_endpoint(socket).address, hello.number(2), hello.number(1));
    }
    return;
  }
  caller.rank = int(hello.number(2));
  ranks_[caller.rank] = &caller;
  ++connected_;
  if (const std::string ours = local_endpoint(socket).address; !is_loopback(ours))
    public_address_ = ours;
  if (monitor_.complete() && !monitor_.has_fault()) {
    broadcast_message(Message(MessageKind::kWelcome, public_address_, host_name(), getpid()));
  }
}

// Rank 0 is told last, because the message may end the process that this thread runs in.
void Coordinator::broadcast_message(const Message& message) {
  for (auto rank = ranks_.rbegin(); rank != ranks_.rend(); ++rank) {
    if (*rank) (*rank)->channel.send(message);
  }
}

}  // namespace megalith
