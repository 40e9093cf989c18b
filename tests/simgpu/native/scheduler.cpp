// Runs a kernel's blocks one after another, and a block's threads from barrier to barrier.

#include <setjmp.h>
#include <string.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "launch.h"

namespace {

struct alignas(64) Line {
  char bytes[64];
};

class Grid : public Context {
 public:
  Grid(const Kernel& kernel, const Launch& given)
      : Context{given},
        kernel_(kernel),
        random_(given.seed),
        blocks_(count(given.grid)),
        threads_(count(given.block)) {
    shared = reserve(shared_memory_, kernel.static_shared + launch.dynamic_shared);
    frames = reserve(frame_memory_, kernel.frame_size * threads_.size());
    look_up = find_range;
    fault = abandon;
    for (u32 i = 0; i < threads_.size(); ++i) locate(i, launch.block, tids_[i]);
  }

  int run() {
    if (int error = setjmp(on_fault_)) return error;
    for (u64 block : arrange(blocks_)) run_block(block);
    return 0;
  }

 private:
  void run_block(u64 block) {
    locate(block, launch.grid, ctaid);
    memset(reinterpret_cast<void*>(shared.start), 0xff, shared.end - shared.start);
    for (u32 i = 0; i < threads_.size(); ++i) {
      *frame(i) = 0;
      stop[i] = at_block_barrier;
    }
    for (Stop turn = at_block_barrier; turn != exited;) {
      for (u64 i : arrange(threads_)) {
        if (stop[i] != turn) continue;
        thread = i;
        memcpy(tid, tids_[i], sizeof tid);
        stop[i] = kernel_.resume(frame(i), launch.parameters, this);
      }
      turn = *std::max_element(stop, stop + threads_.size());
    }
  }

  const std::vector<u64>& arrange(std::vector<u64>& items) {
    std::iota(items.begin(), items.end(), 0);
    if (launch.order == reverse) std::reverse(items.begin(), items.end());
    if (launch.order == shuffle) std::shuffle(items.begin(), items.end(), random_);
    return items;
  }

  u32* frame(u64 i) { return reinterpret_cast<u32*>(frames.start + i * kernel_.frame_size); }

  static u64 count(const u32 size[3]) { return u64(size[0]) * size[1] * size[2]; }

  static void locate(u64 i, const u32 size[3], u32 position[3]) {
    for (int axis = 0; axis < 3; i /= size[axis++]) position[axis] = i % size[axis];
  }

  static Range reserve(std::vector<Line>& memory, u64 size) {
    memory.resize(size / sizeof(Line) + 1);
    return {u64(memory.data()), u64(memory.data()) + size};
  }

  static void find_range(Context* context, u64 address, u64 size) {
    const Range* first = context->launch.ranges;
    const Range* next = std::partition_point(first, first + context->launch.range_count,
                                             [&](Range range) { return range.start <= address; });
    if (next == first || !next[-1].holds(address, size)) abandon(context, illegal_address, address);
    context->recent = next[-1];
  }

  static void abandon(Context* context, Error error, u64 address) {
    context->launch.fault_address = address;
    longjmp(static_cast<Grid*>(context)->on_fault_, error);
  }

  const Kernel& kernel_;
  std::mt19937_64 random_;
  std::vector<u64> blocks_, threads_;
  std::vector<Line> shared_memory_, frame_memory_;
  u32 tids_[1024][3];
  jmp_buf on_fault_;
};

}  // namespace

// Returns 0, or the CUDA error that ended the kernel.
extern "C" int run(const Kernel* kernel, Launch* launch) {
  Grid grid(*kernel, *launch);
  const int error = grid.run();
  launch->fault_address = grid.launch.fault_address;
  return error;
}
