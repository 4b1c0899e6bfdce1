// An HTTP server on libmicrohttpd, with a thread for each connection. It bounds the connections,
// the bodies, and the time that a client may keep it waiting.
#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "base/file.h"

struct MHD_Daemon;
struct MHD_Connection;

namespace megalith {

// A listening socket. Clients that connect wait until an HttpServer takes it over.
struct ListeningSocket {
  // Refuses a port that is in use. Port 0 takes any free one.
  ListeningSocket(const std::string& host, int64_t port);

  Descriptor socket;
  std::string url;  // "http://127.0.0.1:8000"
  bool is_loopback = false;
};

struct HttpLimits {
  int64_t connections = 256;
  int64_t body_bytes = 8 << 20;
  // How long a client may take to send a whole request, or to accept a part of a reply.
  double idle_seconds = 60;
};

class IncomingRequest {
 public:
  explicit IncomingRequest(MHD_Connection* connection) : connection_(connection) {}

  std::optional<std::string_view> header(const char* name) const;
  bool client_is_gone() const;

  std::string method, path, body;
  bool is_too_large = false;  // If so, `body` is empty.

 private:
  MHD_Connection* connection_;
};

struct HttpReply {
  int status = 200;
  std::string body;  // JSON.
  // If it is set, the reply is a stream of events. It waits for the next, and is empty at the end.
  std::function<std::string()> next_events;
};

// These run on the connections' threads, and must not throw.
struct HttpHandlers {
  // Sees the headers alone. If it gives a reply, the body is thrown away as it arrives.
  std::function<std::optional<HttpReply>(const IncomingRequest&)> screen;
  // The request lives until its reply has been sent or abandoned.
  std::function<HttpReply(const IncomingRequest&)> answer;
};

class HttpServer {
 public:
  HttpServer(ListeningSocket listening, const HttpLimits& limits, HttpHandlers handlers);
  HttpServer(const HttpServer&) = delete;
  ~HttpServer();  // Waits for the handlers to return.

  void close_idle_connections();  // Call it every so often.
  bool is_answering() const;

 private:
  struct Connection;
  friend struct HttpCallbacks;

  void set_waiting(Connection& connection, bool waits_for_client);

  HttpLimits limits_;
  HttpHandlers handlers_;
  mutable std::mutex mutex_;  // For the list, and each connection's state of waiting.
  std::list<Connection> connections_;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace megalith
