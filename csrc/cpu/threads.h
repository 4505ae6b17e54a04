// Sharing work between threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <vector>

namespace treefold::cpu {

// Calls work(state, item) for every item below `items`; each thread has a state of its own. Items
// start in order, so one may wait for an earlier one. `work` must not throw.
template <typename MakeState, typename Work>
void parallel_for(int64_t items, int32_t threads, const MakeState& make_state, const Work& work) {
  std::atomic<int64_t> next = 0;
  const auto take_items = [&] {
    auto state = make_state();
    for (int64_t item = next++; item < items; item = next++) work(state, item);
  };
  std::vector<std::future<void>> others;
  for (int64_t thread = 1; thread < std::min<int64_t>(threads, items); ++thread) {
    others.push_back(std::async(std::launch::async, take_items));
  }
  take_items();
  for (std::future<void>& other : others) other.get();
}

// Lets threads add to one sum in a fixed order, so that it rounds the same way on every run.
class Turnstile {
 public:
  // Calls `add` once `earlier` others have passed.
  template <typename Add>
  void pass(int32_t earlier, const Add& add) {
    for (int32_t seen = passed_; seen != earlier; seen = passed_) passed_.wait(seen);
    add();
    ++passed_;
    passed_.notify_all();
  }

 private:
  std::atomic<int32_t> passed_ = 0;
};

}  // namespace treefold::cpu
