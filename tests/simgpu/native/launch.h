// What the scheduler and a translated kernel share. `Launch` is mirrored in kernels.py.
#pragma once

#include <stdint.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

enum Error { illegal_address = 700, failed_assertion = 710, misaligned_address = 716, trap = 719 };
enum Order : u32 { forward, reverse, shuffle };

// Why a thread has stopped. The scheduler resumes the highest first.
enum Stop : u8 { exited, at_block_barrier, at_warp_barrier };

struct Range {
  u64 start, end;
  bool holds(u64 address, u64 size) const { return address >= start && address < end && size <= end - address; }
};

struct Launch {
  u32 grid[3], block[3];
  u32 dynamic_shared;
  Order order;
  u64 seed;
  char** parameters;
  u64 globals;          // where the module's variables start
  const Range* ranges;  // the memory that this device may touch, sorted
  u64 range_count;
  u64 fault_address;
};

// The running thread's view of the device.
struct Context {
  Launch launch;
  u32 ctaid[3], tid[3];
  u32 thread;  // its number in the block
  u64 clock;
  Range shared, frames;
  Range recent;  // the allocation last touched
  Stop stop[1024];
  u64 offered[1024];  // what each thread has put up for a shuffle or a vote
  void (*look_up)(Context*, u64 address, u64 size);  // sets `recent`, or faults
  void (*fault)(Context*, Error, u64 address);       // does not return
};

// A frame holds what a thread keeps while it waits. It starts with a u32: where to resume.
struct Kernel {
  Stop (*resume)(void* frame, char** parameters, Context*);
  u64 frame_size, static_shared;
};
