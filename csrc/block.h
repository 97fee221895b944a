// Memory for the ops' outputs. malloc hands large blocks back to the system, and the page faults
// of taking them again cost a fifth of the encoder's time, so the last few are kept.
#pragma once

#include <deque>

#include "ops.h"

namespace cige {

// Made and destroyed only under the GIL.
class Block {
 public:
  explicit Block(size_t bytes) : bytes_(bytes) {
    const auto fits = [bytes](const Spare& spare) { return spare.bytes == bytes; };
    if (const auto found = std::find_if(spares().begin(), spares().end(), fits);
        found != spares().end()) {
      data_ = found->data;
      spares().erase(found);
    } else {
      data_ = CacheAligned<char>().allocate(bytes);
    }
  }
  Block(const Block&) = delete;

  ~Block() {
    if (bytes_ < kSmall || bytes_ > kMostBytes) {
      CacheAligned<char>().deallocate(data_, bytes_);
      return;
    }
    spares().push_front({data_, bytes_});
    size_t total = 0;
    for (const Spare& spare : spares()) total += spare.bytes;
    for (; total > kMostBytes || spares().size() > kMostBlocks; spares().pop_back()) {
      total -= spares().back().bytes;
      CacheAligned<char>().deallocate(spares().back().data, spares().back().bytes);
    }
  }

  void* data() const { return data_; }

 private:
  static constexpr size_t kSmall = 128 << 10, kMostBytes = 128 << 20, kMostBlocks = 16;
  struct Spare {
    char* data;
    size_t bytes;
  };

  static std::deque<Spare>& spares() {
    static auto* kept = new std::deque<Spare>;  // arrays may outlive static destructors
    return *kept;
  }

  char* data_;
  size_t bytes_;
};

}  // namespace cige
