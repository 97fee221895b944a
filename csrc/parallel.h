// A small thread pool of our own: OpenMP runtimes clash between libraries and hang after a fork.
#pragma once

#include <cstdint>
#include <functional>

namespace cige {

// Calls body(begin, end) on runs of at most `grain` that cover [0, count), on up to `threads`
// threads, the caller's among them. Any number of threads may call it at once. The first
// exception is thrown again in the caller.
void parallel_for(int64_t count, int64_t grain, int threads,
                  const std::function<void(int64_t, int64_t)>& body);

}  // namespace cige
