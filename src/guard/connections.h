// The kernel's table of TCP sockets.
#pragma once

#include "comm/socket.h"

namespace megalith {

struct Connection {
  Endpoint near, far;
  bool listens = false;
  int64_t inode = 0;  // A process that holds it has a descriptor that links to "socket:[inode]".
};

// `folder` is /proc/net, or a process's own.
std::vector<Connection> read_connections(const fs::path& folder);

}  // namespace megalith
