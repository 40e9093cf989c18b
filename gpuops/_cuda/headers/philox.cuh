// Philox4x32-10, with the key and counter laid out as in gpuops/_numpy/philox.py.

#include "grid.cuh"

struct Draw {
  u64 seed;
  u64 call;
};

struct Block {
  u32 word[4];
};

__device__ __forceinline__ Block philox(Draw draw, u64 block) {
  u32 c0 = u32(block), c1 = u32(block >> 32);
  u32 c2 = u32(draw.call), c3 = u32(draw.call >> 32);
  u32 k0 = u32(draw.seed), k1 = u32(draw.seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 p0 = u64(0xD2511F53u) * c0;
    const u64 p1 = u64(0xCD9E8D57u) * c2;
    c0 = u32(p1 >> 32) ^ c1 ^ k0;
    c1 = u32(p1);
    c2 = u32(p0 >> 32) ^ c3 ^ k1;
    c3 = u32(p0);
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  return {{c0, c1, c2, c3}};
}
