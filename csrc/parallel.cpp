#include "parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

namespace cige {
namespace {

struct Job {
  const std::function<void(int64_t, int64_t)>& body;
  int64_t count, grain;
  std::atomic<int64_t> next{0};
  std::atomic<int> helpers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void work() {
    try {
      for (int64_t begin; (begin = next.fetch_add(grain)) < count;)
        body(begin, std::min(count, begin + grain));
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
      next = count;
    }
  }
};

// Long enough to bridge the gap between two ops of one call, short enough not to starve the
// caller's other thread pools.
template <class Done>
void spin_until(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

class Pool {
 public:
  void run(Job& job, int helpers) {
    {
      std::lock_guard lock(mutex_);
      try {
        for (; workers_ < helpers; ++workers_) std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        // At the system's thread limit, the threads that exist do the work.
      }
      invitations_.insert(invitations_.end(), helpers, &job);
      invited_ = true;
    }
    for (int i = 0; i < helpers; ++i) wake_.notify_one();
    job.work();
    std::unique_lock lock(mutex_);
    invitations_.erase(std::remove(invitations_.begin(), invitations_.end(), &job),
                       invitations_.end());
    invited_ = !invitations_.empty();
    lock.unlock();
    spin_until([&] { return job.helpers == 0; });
    lock.lock();
    left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void serve() {
    for (;;) {
      spin_until([&] { return invited_.load(); });
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return !invitations_.empty(); });
      Job& job = *invitations_.front();
      invitations_.pop_front();
      invited_ = !invitations_.empty();
      ++job.helpers;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helpers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, left_;
  std::deque<Job*> invitations_;
  std::atomic<bool> invited_{false};
  int workers_ = 0;
};

// Never destroyed, as its threads outlive main. A forked child has none of them: it starts anew.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body) {
  Job job{body, count, grain};
  const int64_t helpers = std::min<int64_t>(threads, (count + grain - 1) / grain) - 1;
  if (helpers > 0) {
    pool->run(job, static_cast<int>(helpers));
  } else {
    job.work();
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace cige
