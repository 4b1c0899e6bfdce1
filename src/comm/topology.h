// Which ranks of a group over host memory are connected: about log n of them to each.
#pragma once

#include <bit>
#include <vector>

namespace megalith {

inline constexpr int kMostInFullMesh = 16;

// The neighbours in a ring, and those in a hypercube.
inline std::vector<int> usual_peers(int rank, int size) {
  std::vector<int> peers{(rank + 1) % size, (rank + size - 1) % size};
  for (int other = 0; size <= kMostInFullMesh && other < size; ++other) peers.push_back(other);
  for (int bit = 1; bit < size; bit *= 2) {
    if ((rank ^ bit) < size) peers.push_back(rank ^ bit);
  }
  return peers;
}

// The usual peer through which a message from `rank` reaches `to`, in at most log n hops.
inline int next_hop(int rank, int to, int size) {
  if (size <= kMostInFullMesh) return to;
  // Clearing a bit always gives a rank, and so does setting one once none is left to clear.
  int bit = 1;
  while (((rank ^ to) & bit) == 0 || (rank ^ bit) >= size) bit *= 2;
  return rank ^ bit;
}

}  // namespace megalith
