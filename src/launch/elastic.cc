#include "launch/elastic.h"

#include <sys/socket.h>

#include <csignal>
#include <list>

#include "base/log.h"
#include "base/strings.h"
#include "launch/signals.h"

namespace megalith {
namespace {

// In seconds: how long a node that is alive takes to accept a connection, and how long a first
// start waits for more nodes once it has enough, as torchrun does.
constexpr double kToConnect = 5, kLastCall = 30, kPollInterval = 0.05;

// A call to another node's listener.
class Call {
 public:
  explicit Call(const Endpoint& endpoint) {
    std::string problem;
    for (Descriptor& socket : dial(endpoint.address, {endpoint.port}, problem))
      channel_.emplace(std::move(socket));
  }

  bool is_lost() {
    if (!channel_) return true;
    if (const auto message = channel_->receive()) greeting_ = message->text(0);
    return !channel_->ended().empty() ||
           (clock_.seconds() > kToConnect && remote_endpoint(channel_->socket()).port == 0);
  }
  const std::string& greeting() const { return greeting_; }
  Channel take() { return std::move(channel_.value()); }

 private:
  std::optional<Channel> channel_;
  std::string greeting_;
  Stopwatch clock_;
};

// A supervisor keeps the stop signals blocked between its attempts, when they would otherwise wait.
void pause_briefly() {
  Signals::release({SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU});
  await_any({}, kPollInterval);
}

}  // namespace

NodeRendezvous::NodeRendezvous(NodeRole role, int fewest, std::function<bool(int)> can_run)
    : role_(std::move(role)), fewest_(fewest), can_run_(std::move(can_run)) {
  raise_limits();
  const std::string id = fmt::format("nodes of port {}", role_.master_port);
  first_ = {
      .place = role_.node,
      .timeout = role_.timeout,
      .host = role_.master_address,
      .reach = is_loopback(role_.master_address) ? BindScope::kLoopback : BindScope::kEverywhere,
      .ports = spare_ports(id),
      .id = id};
  Rendezvous own = first_;
  if (role_.node.index > 0) own.ports = {0};
  listener_ = listen_for_ranks(own);
}

NodeRendezvous::Round NodeRendezvous::meet() {
  if (roster_.empty() && role_.node.index > 0) {
    if (const auto round = follow(find_coordinator(first_), role_.master_address)) return *round;
    throw Error(Status::kRefused, cause::kRendezvousTimeout,
                "node 0 ended before the nodes had met; its log says why");
  }
  for (const auto& [node, endpoint] : std::map(roster_)) {
    if (node >= role_.node.index) break;
    Call call(endpoint);
    // It answers when its own ranks have ended, which may take them the whole timeout.
    for (const Stopwatch clock;
         !call.is_lost() && call.greeting().empty() && clock.seconds() < role_.timeout + kLastCall;)
      pause_briefly();
    if (call.greeting() == first_.id) {
      if (const auto round = follow(call.take(), endpoint.address)) return *round;
    }
    roster_.erase(node);
    info("node {} ({}) does not answer", node, endpoint.address);
  }
  return lead();
}

// The leader sends each chosen node as a value of the store, and then its welcome.
std::optional<NodeRendezvous::Round> NodeRendezvous::follow(Channel leader,
                                                            const std::string& address) {
  leader.send(Message(MessageKind::kHello, role_.job, role_.node.index, role_.ranks,
                      local_endpoint(listener_).port, next_number_));
  std::map<int, Endpoint> roster;
  for (const Stopwatch clock;
       leader.ended().empty() && clock.seconds() < role_.timeout + 2 * kLastCall; pause_briefly()) {
    while (const auto message = leader.receive()) {
      if (message->kind == MessageKind::kStop)
        throw Error(Status::kRefused, cause::kRendezvousTimeout, Failure::from(*message).what);
      if (message->kind == MessageKind::kStoreValue)
        roster[int(message->number(0))] = {roster.empty() ? address : message->name(1),
                                           int(message->number(2))};
      if (message->kind != MessageKind::kWelcome || roster.empty()) continue;
      roster_ = roster;
      return take_place(address, int(message->number(0)));
    }
  }
  return std::nullopt;
}

std::map<int, NodeRendezvous::Member> NodeRendezvous::gather_members() {
  const int self = role_.node.index;
  std::map<int, Member> members;
  members[self].endpoint = {roster_.contains(self) ? roster_[self].address : role_.master_address,
                            local_endpoint(listener_).port};
  std::map<int, Call> awaited;
  for (const auto& [node, endpoint] : roster_) {
    if (node > self) awaited.emplace(node, endpoint);
  }
  std::list<Channel> callers;
  std::optional<Stopwatch> since_enough;
  const bool is_first_start = next_number_ == 0;
  bool has_said = false;
  for (const Stopwatch clock; clock.seconds() < role_.timeout + (awaited.empty() ? 0 : kLastCall);
       pause_briefly()) {
    while (
        Descriptor socket{accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)})
      callers.emplace_back(std::move(socket)).send(Message(MessageKind::kGreeting, first_.id));
    callers.remove_if([&](Channel& caller) {
      const auto hello = caller.receive();
      if (!hello || hello->kind != MessageKind::kHello) return !caller.ended().empty();
      const int64_t node = hello->number(1);
      if (hello->text(0) == role_.job && hello->number(2) == role_.ranks && node > self &&
          node < role_.node.count && !members.contains(int(node))) {
        next_number_ = std::max(next_number_, int(hello->number(4)));  // The leader may be new.
        members[int(node)] = {{remote_endpoint(caller.socket()).address, int(hello->number(3))},
                              std::move(caller)};
      } else {
        caller.send(Failure{
            .what = fmt::format("node {} was turned away; give each node the same --nnodes and "
                                "--nproc-per-node, and its own --node-rank",
                                node)}
                        .as(MessageKind::kStop));
      }
      return true;
    });
    for (auto member = std::next(members.begin()); member != members.end();) {
      member->second.channel.value().receive();
      member = member->second.channel.value().ended().empty() ? std::next(member)
                                                              : members.erase(member);
    }
    for (auto call = awaited.begin(); call != awaited.end();) {
      const bool is_here = members.contains(call->first),
                 is_lost = !is_here && call->second.is_lost();
      if (is_lost) info("node {} ({}) does not answer", call->first, roster_[call->first].address);
      call = is_here || is_lost ? awaited.erase(call) : std::next(call);
    }
    if (std::ssize(members) >= fewest_ && !since_enough) since_enough.emplace();
    const bool is_last_call_over =
        !is_first_start || std::ssize(members) == role_.node.count ||
        (since_enough && since_enough->seconds() > std::min(kLastCall, role_.timeout / 2));
    if (std::ssize(members) >= fewest_ && awaited.empty() && is_last_call_over) break;
    if (clock.seconds() > 2 * kToConnect && !std::exchange(has_said, true))
      info("waiting for more nodes: {} here, of {} to {}", members.size(), fewest_,
           role_.node.count);
  }
  return members;
}

NodeRendezvous::Round NodeRendezvous::lead() {
  std::map<int, Member> members = gather_members();
  const auto tell_all = [&](const Message& message) {
    for (auto& [node, member] : members) {
      if (member.channel) member.channel->send(message);
    }
  };
  int count = int(members.size());
  while (count >= fewest_ && !can_run_(count * role_.ranks)) --count;
  if (count < fewest_) {
    const Error error(Status::kRefused, cause::kRendezvousTimeout,
                      std::ssize(members) < fewest_
                          ? fmt::format("only {} came within {}, and --nnodes asks for at least "
                                        "{}; start the others, or lower that",
                                        count_of(std::ssize(members), "node"),
                                        name_seconds(role_.timeout), fewest_)
                          : fmt::format("no {} to {} nodes can share this layout and "
                                        "--global-batch-size; start more, or change those",
                                        fewest_, members.size()));
    tell_all(Failure::of(error).as(MessageKind::kStop));
    throw Error(error);
  }
  roster_.clear();
  for (const auto& [node, member] : members) {
    if (std::ssize(roster_) == count) break;
    roster_[node] = member.endpoint;
    tell_all(
        Message(MessageKind::kStoreValue, node, member.endpoint.address, member.endpoint.port));
  }
  tell_all(Message(MessageKind::kWelcome, next_number_));
  // Each node hangs up when it has read everything.
  for (const Stopwatch clock; auto& [node, member] : members) {
    while (member.channel && member.channel->ended().empty() && clock.seconds() < kToConnect) {
      if (!member.channel->receive() && member.channel->ended().empty()) pause_briefly();
    }
  }
  return take_place(roster_.begin()->second.address, next_number_);
}

NodeRendezvous::Round NodeRendezvous::take_place(const std::string& leaders_address, int number) {
  next_number_ = number + 1;
  const auto self = roster_.find(role_.node.index);
  if (self == roster_.end()) return {std::nullopt, number};
  NodeRole role = role_;
  role.node = {int(std::distance(roster_.begin(), self)), int(roster_.size())};
  role.master_address = leaders_address;
  if (role.node.count < role_.node.count) {
    warn_of("slow", "the job runs on {} of its {} nodes, at the same global batch", role.node.count,
            role_.node.count);
  }
  return {role, number};
}

}  // namespace megalith
