#include "backend/backend.h"

#include "backend/communicator.h"
#include "base/timeline.h"

namespace megalith {
namespace {

[[noreturn]] void refuse_nccl(const Backend& backend) {
  refuse("NCCL needs a GPU, and the device is: {}; use --distributed-backend gloo",
         backend.describe());
}

}  // namespace

Activity activity_of(const Op& any) {
  const auto of = [](const auto& op) {
    Activity activity{std::string(op.kName)};
    if constexpr (requires { op.details(); }) activity.name += op.details();
    if constexpr (requires { op.flops(); }) activity.flops = op.flops();
    for (const op::Operand& operand : op.operands()) activity.bytes += double(operand.bytes_moved);
    return activity;
  };
  return std::visit(of, any);
}

void Queue::run(const Op& op) {
  std::visit([](const auto& o) { o.check(); }, op);
  if (!Timeline::is_recording()) return submit(op);
  const Timeline::Mark mark(activity_of(op));
  submit(op);
  wait();
}

std::string Backend::new_communicator_id() { refuse_nccl(*this); }

std::unique_ptr<Communicator> Backend::connect(const std::string&, Partition) {
  refuse_nccl(*this);
}

}  // namespace megalith
