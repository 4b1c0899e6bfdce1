#include "backend/backend.h"

#include "backend/communicator.h"

namespace megalith {
namespace {

[[noreturn]] void refuse_nccl(const Backend& backend) {
  refuse("NCCL needs a GPU, and the device is: {}; use --distributed-backend gloo",
         backend.describe());
}

}  // namespace

std::string Backend::new_communicator_id() { refuse_nccl(*this); }

std::unique_ptr<Communicator> Backend::connect(const std::string&, Share) { refuse_nccl(*this); }

}  // namespace megalith
