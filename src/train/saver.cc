#include "train/saver.h"

#include "base/caught.h"
#include "base/log.h"
#include "base/os/interrupt.h"

namespace megalith {

Saver::Saver(const Job& job, const Model& model, Consensus& consensus, bool in_background)
    : job_(job), model_(model), consensus_(consensus) {
  if (job.earlier_state()) latest_ = job.source->folder();
  if (!in_background) return;
  background_ = job.world.for_background("save");
  snapshot_.emplace(model.params(), saved_roles(model, !job.config.skip_saving_optimizer));
  gatherer_.emplace(model.params(), model.mesh(), background_->host(), &*snapshot_);
}

Saver::~Saver() { confirm(false); }

void Saver::save(CheckpointContents contents, const std::function<void()>& then,
                 const Stopwatch& clock) {
  const SaveFolder& folder = job_.destination.value();
  const auto finish = [then](Consensus& consensus) {
    consensus.together([&] {
      if (consensus.world().rank() == 0) then();
    });
  };
  if (!snapshot_) {
    ShardGatherer gatherer(model_.params(), model_.mesh());
    latest_ = folder.save(std::move(contents), gatherer, consensus_, [] { return true; });
    finish(consensus_);
    return info("saved {} in {:.1f} s", latest_.string(), clock.seconds());
  }

  snapshot_->take();
  const std::shared_future<bool> is_sound = verdict_.emplace().get_future();
  writing_ = std::async(std::launch::async, [=, this, &folder, contents = std::move(contents),
                                             stall = clock.seconds()] {
    pthread_setname_np(pthread_self(), "save");
    try {
      Consensus consensus(*background_);
      double seconds = 0;
      fs::path saved = folder.save(contents, *gatherer_, consensus, [&] {
        seconds = clock.seconds();
        return is_sound.get();
      });
      if (saved.empty()) return saved;
      finish(consensus);
      info("saved {} in {:.1f} s, in the background after a pause of {:.3f} s", saved.string(),
           seconds, stall);
      return saved;
    } catch (const SharedError&) {
      throw;
    } catch (...) {
      job_.world.abort_job(caught_error());
      throw;
    }
  });
}

void Saver::confirm(bool is_sound) {
  if (verdict_) std::exchange(verdict_, std::nullopt)->set_value(is_sound);
}

// A failure has reached every rank's thread, and only rank 0 passes it on, so that it is raised
// once.
void Saver::collect() {
  try {
    if (const fs::path saved = writing_.get(); !saved.empty()) latest_ = saved;
  } catch (const Error&) {
    if (job_.world.rank() == 0) consensus_.attempt([] { throw; });
  }
}

void Saver::poll() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    collect();
}

void Saver::wait() {
  MEGALITH_CHECK(!verdict_);
  const SaveInProgress saving;
  if (writing_.valid()) collect();
  consensus_.vote();
}

}  // namespace megalith
