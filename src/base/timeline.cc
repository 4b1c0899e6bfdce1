#include "base/timeline.h"

#include <utility>

namespace megalith {
namespace {

thread_local Timeline* recording = nullptr;

}  // namespace

Timeline::Recording::Recording(Timeline& timeline) { recording = &timeline; }
Timeline::Recording::~Recording() { recording = nullptr; }

Timeline::Mark::Mark(Activity activity) : timeline_(std::exchange(recording, nullptr)) {
  if (timeline_) timeline_->entries_.push_back({std::move(activity), timeline_->now()});
}

Timeline::Mark::~Mark() {
  if (!timeline_) return;
  Entry& entry = timeline_->entries_.back();
  entry.seconds = timeline_->now() - entry.start;
  recording = timeline_;
}

bool Timeline::is_recording() { return recording != nullptr; }

}  // namespace megalith
