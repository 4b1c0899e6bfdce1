// The device mesh.
#pragma once

#include "comm/layout.h"
#include "comm/world.h"

namespace megalith {

// A rank's coordinate in a layout, and its process group along each axis.
class Mesh {
 public:
  // Every rank of the world calls this.
  Mesh(const Layout& layout, World& world, Backend& device);
  // A mesh for dry runs, which has the same shapes and sends nothing.
  Mesh(const Layout& layout, int rank);
  static const Mesh& single();

  const Layout& layout() const { return layout_; }
  const MeshCoordinate& place() const { return place_; }
  World& world() const { return world_; }

  // These groups work on device memory.
  Group& tensor() const { return *tensor_; }
  Group& context() const { return *context_; }
  Group& experts() const { return *experts_; }
  // The ranks that hold the same dense weights, or the same share of divided experts.
  Group& replicas(bool of_experts = false) const {
    return of_experts ? *expert_replicas_ : *replicas_;
  }
  Group& pipeline() const { return *pipeline_; }
  // The first and last pipeline stages. A middle stage is in a group of its own.
  Group& ends() const { return *ends_; }
  Group& all() const { return *all_; }

 private:
  template <typename Make>
  void make_groups(const Make& make);

  Layout layout_;
  MeshCoordinate place_;
  std::unique_ptr<World> dry_world_;
  World& world_;
  std::unique_ptr<Group> tensor_, context_, experts_, replicas_, expert_replicas_, pipeline_, ends_,
      all_;
};

}  // namespace megalith
