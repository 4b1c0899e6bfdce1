#include "serve/http.h"

#include <microhttpd.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/progress.h"
#include "base/strings.h"

namespace megalith {

ListeningSocket::ListeningSocket(const std::string& host, int64_t port) {
  const addrinfo wanted{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found))
    refuse("--host {}: {}; give one of this machine's addresses", host, gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> address(found, freeaddrinfo);

  socket = Descriptor(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(socket.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0) {
    throw Error(Status::kRefused, errno == EADDRINUSE ? cause::kPortInUse : cause::kNone,
                fmt::format("cannot listen on {}, port {}: {}; choose another --port or --host",
                            host, port, std::strerror(errno)));
  }
  char name[NI_MAXHOST], service[NI_MAXSERV];
  getsockname(socket.get(), address->ai_addr, &address->ai_addrlen);
  getnameinfo(address->ai_addr, address->ai_addrlen, name, sizeof name, service, sizeof service,
              NI_NUMERICHOST | NI_NUMERICSERV);
  url = address->ai_family == AF_INET6 ? fmt::format("http://[{}]:{}", name, service)
                                       : fmt::format("http://{}:{}", name, service);
  is_loopback = url.starts_with("http://127.") || url.starts_with("http://[::1]");
}

namespace {

int socket_of(MHD_Connection* connection) {
  return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

}  // namespace

std::optional<std::string_view> IncomingRequest::header(const char* name) const {
  const char* value = MHD_lookup_connection_value(connection_, MHD_HEADER_KIND, name);
  return value ? std::optional<std::string_view>(value) : std::nullopt;
}

bool IncomingRequest::client_is_gone() const {
  pollfd end{socket_of(connection_), POLLRDHUP};
  return poll(&end, 1, 0) > 0;
}

// The library's own timeout starts again at each byte, and also counts the time that we take. So
// we keep the time ourselves.
struct HttpServer::Connection {
  HttpServer& server;
  Descriptor socket;  // A copy, whose number cannot pass to another file while it is listed.
  std::optional<Stopwatch> waiting = Stopwatch();  // For the client.
  bool is_closed = false, is_answering = false;

  // Only the connection's own thread uses these.
  std::optional<IncomingRequest> request;
  std::optional<HttpReply> reply;
  size_t sent = 0;  // Of the events in the reply's body.

  void close() {
    shutdown(socket.get(), SHUT_RDWR);
    is_closed = true;
  }
};

struct HttpCallbacks {
  using Connection = HttpServer::Connection;

  static Connection& own(MHD_Connection* connection) {
    return *static_cast<Connection*>(
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context);
  }

  // Past the limit, the connection that has been idle longest gives way. That may be the new one.
  static void on_connection(void* self, MHD_Connection* connection, void** context,
                            MHD_ConnectionNotificationCode event) {
    HttpServer& server = *static_cast<HttpServer*>(self);
    const std::lock_guard lock(server.mutex_);
    std::list<Connection>& all = server.connections_;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
      all.remove_if([&](const Connection& each) { return &each == *context; });
      return;
    }
    *context = &all.emplace_back(Connection{server, Descriptor(dup(socket_of(connection)))});
    if (std::ranges::count(all, false, &Connection::is_closed) <= server.limits_.connections)
      return;
    std::ranges::max_element(all, {}, [](const Connection& each) {
      return each.waiting && !each.is_closed ? each.waiting->seconds() : -1;
    })->close();
  }

  // It is called with the headers, then with each part of the body, and once more at its end.
  static MHD_Result on_request(void*, MHD_Connection* connection, const char* path,
                               const char* method, const char*, const char* part, size_t* size,
                               void**) try {
    Connection& state = own(connection);
    const HttpHandlers& handlers = state.server.handlers_;
    const int64_t limit = state.server.limits_.body_bytes;
    if (!state.request) {
      IncomingRequest& request = state.request.emplace(connection);
      request.method = method;
      request.path = path;
      request.is_too_large = parse_integer(request.header("Content-Length").value_or("0")) > limit;
      state.reply = handlers.screen(request);
      // Most clients send the whole body before they read, and would miss an earlier reply.
      return state.reply && request.header("Expect") ? send(connection) : MHD_YES;
    }
    IncomingRequest& request = *state.request;
    if (const size_t count = std::exchange(*size, 0); count > 0) {
      if (!state.reply && int64_t(request.body.size() + count) > limit) {
        request.is_too_large = true;
        std::string().swap(request.body);
        state.reply = handlers.screen(request);
      }
      if (!state.reply) request.body.append(part, count);
      return MHD_YES;
    }
    state.server.set_waiting(state, false);
    if (!state.reply) state.reply = handlers.answer(request);
    state.server.set_waiting(state, true);
    return send(connection);
  } catch (const std::bad_alloc&) {
    return MHD_NO;
  }

  static MHD_Result send(MHD_Connection* connection) {
    constexpr size_t kBlock = 16 << 10;
    Connection& state = own(connection);
    HttpReply& reply = state.reply.value();
    MHD_Response* response =
        reply.next_events
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, kBlock, on_read, &state, nullptr)
            : MHD_create_response_from_buffer(reply.body.size(), reply.body.data(),
                                              MHD_RESPMEM_PERSISTENT);
    if (!response) return MHD_NO;
    MHD_add_response_header(response, "Content-Type",
                            reply.next_events ? "text/event-stream" : "application/json");
    MHD_add_response_header(response, "Cache-Control", "no-store");
    const MHD_Result result = MHD_queue_response(connection, reply.status, response);
    MHD_destroy_response(response);
    return result;
  }

  static ssize_t on_read(void* connection, uint64_t, char* buffer, size_t room) {
    Connection& state = *static_cast<Connection*>(connection);
    HttpReply& reply = state.reply.value();
    if (state.sent == reply.body.size()) {
      state.server.set_waiting(state, false);
      reply.body = reply.next_events();
      state.sent = 0;
      state.server.set_waiting(state, true);
    }
    if (reply.body.empty()) return MHD_CONTENT_READER_END_OF_STREAM;
    const size_t count = reply.body.copy(buffer, room, state.sent);
    state.sent += count;
    return ssize_t(count);
  }

  static void on_finished(void*, MHD_Connection* connection, void**, MHD_RequestTerminationCode) {
    Connection& state = own(connection);
    state.reply.reset();
    state.request.reset();
    state.sent = 0;
    const std::lock_guard lock(state.server.mutex_);
    state.waiting.emplace();
    state.is_answering = false;
  }
};

HttpServer::HttpServer(ListeningSocket listening, const HttpLimits& limits, HttpHandlers handlers)
    : limits_(limits), handlers_(std::move(handlers)) {
  // Connections that we have closed still count for the library until their threads end.
  const auto most = unsigned(2 * limits.connections + 16);
  daemon_ = MHD_start_daemon(
      MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, nullptr,
      nullptr, HttpCallbacks::on_request, nullptr, MHD_OPTION_LISTEN_SOCKET,
      dup(listening.socket.get()), MHD_OPTION_CONNECTION_LIMIT, most, MHD_OPTION_NOTIFY_CONNECTION,
      HttpCallbacks::on_connection, this, MHD_OPTION_NOTIFY_COMPLETED, HttpCallbacks::on_finished,
      nullptr, MHD_OPTION_END);
  if (!daemon_) fail("cannot start the HTTP server: {}", std::strerror(errno));
}

HttpServer::~HttpServer() { MHD_stop_daemon(daemon_); }

void HttpServer::set_waiting(Connection& connection, bool waits_for_client) {
  const std::lock_guard lock(mutex_);
  connection.waiting = waits_for_client ? std::optional(Stopwatch()) : std::nullopt;
  connection.is_answering = true;
}

void HttpServer::close_idle_connections() {
  const std::lock_guard lock(mutex_);
  for (Connection& each : connections_) {
    if (each.waiting && each.waiting->seconds() > limits_.idle_seconds) each.close();
  }
}

bool HttpServer::is_answering() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(connections_, &Connection::is_answering);
}

}  // namespace megalith
