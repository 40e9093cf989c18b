// index_add: group the pairs by row, then sum each output exactly. Integer atomics order the pairs
// within a row, and do so differently in each run, which an exact sum cannot show. A kernel reads
// only what an earlier one wrote, so none needs a fence.

#include "exact_sum.cuh"

// The most pairs that one thread sums, leaving room for the term from x. A row with more is
// "long": several threads share each of its outputs. The number is also in index_add.py.
constexpr u64 kChunk = ExactSum<u32>::kMaxTerms - 1;
constexpr u64 kShort = ~0ull;

// Returns the row that an index names, which is at least `rows` if it is out of range. `wrap` is
// what a negative index gains: `rows`, or 0 if it stands for a huge unsigned one.
__device__ __forceinline__ u64 row_of(i64 index, u64 wrap) {
  return index + (index < 0 ? wrap : 0);
}

// Up to kChunk pairs of one row.
struct Chunk {
  u64 row;
  u64 start, remaining;  // where they are in `order`, and how many the row has from there on
  u64 slot;              // the row's number among the long ones, or kShort
};

// How many of each have been handed out.
struct Totals {
  u64 pairs, chunks, long_rows;
};

// Counts each row's pairs in `table`, and gives each pair a rank within its row.
extern "C" __global__ void rank_pairs(const i64* index, u64 count, u64 rows, u64 wrap, u64* table,
                                      u64* ranks) {
  for (u64 pair = thread_index(); pair < count; pair += thread_count()) {
    const u64 row = row_of(index[pair], wrap);
    if (row < rows) ranks[pair] = atomicAdd(table + row, 1ull);
  }
}

// Reserves each row's part of `order` and of `chunks`. `table` then has each row's first chunk.
extern "C" __global__ void place_rows(u64 rows, u64* table, Totals* totals, Chunk* chunks,
                                      u64* long_rows) {
  for (u64 row = thread_index(); row < rows; row += thread_count()) {
    const u64 count = table[row];
    if (!count) continue;
    const u64 slot = count > kChunk ? atomicAdd(&totals->long_rows, 1ull) : kShort;
    if (slot != kShort) long_rows[slot] = row;
    const u64 first = atomicAdd(&totals->chunks, (count + kChunk - 1) / kChunk);
    chunks[first] = {row, atomicAdd(&totals->pairs, count), count, slot};
    table[row] = first;
  }
}

// Lists the pairs row by row in `order`, and describes the later chunks of the long rows.
extern "C" __global__ void place_pairs(const i64* index, u64 count, u64 rows, u64 wrap,
                                       const u64* table, const u64* ranks, Chunk* chunks,
                                       u64* order) {
  for (u64 pair = thread_index(); pair < count; pair += thread_count()) {
    const u64 row = row_of(index[pair], wrap);
    if (row >= rows) continue;
    Chunk* const first = chunks + table[row];
    const u64 rank = ranks[pair], at = first->start + rank;
    order[at] = pair;
    if (rank && rank % kChunk == 0) {
      first[rank / kChunk] = {row, at, first->remaining - rank, first->slot};
    }
  }
}

// A thread sums one column of one chunk. `out` starts as a copy of x, and `partial` as zeros.
template <class Bits>
__device__ __forceinline__ void sum_chunks(Bits* out, u64 width, const Totals* totals, u64* partial,
                                           const Bits* values, const Chunk* chunks,
                                           const u64* order) {
  using Sum = ExactSum<Bits>;
  typename Sum::Digits digits;
  for (u64 i = thread_index(), end = totals->chunks * width; i < end; i += thread_count()) {
    const Chunk chunk = chunks[i / width];
    const u64 column = i % width;
    const int count = min(chunk.remaining, kChunk);
    Sum sum(digits);
#pragma unroll 1
    for (int first = 0; first < count; first += 4) {
      Bits terms[4];  // loaded together, so that their latencies overlap
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        terms[j] = values[order[chunk.start + min(first + j, count - 1)] * width + column];
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) sum.add(first + j < count ? terms[j] : Sum::kMinusZero);
    }
    if (chunk.slot == kShort) {
      Bits& result = out[chunk.row * width + column];
      sum.add(result);
      result = sum.rounded();
    } else {
      sum.add_to(partial + chunk.slot * Sum::kWords * width + column, width);
    }
  }
}

template <class Bits>
__device__ __forceinline__ void finish_long_rows(Bits* out, u64 width, const Totals* totals,
                                                 const u64* partial, const u64* long_rows) {
  using Sum = ExactSum<Bits>;
  typename Sum::Digits digits;
  for (u64 i = thread_index(), end = totals->long_rows * width; i < end; i += thread_count()) {
    const u64 slot = i / width, column = i % width;
    Bits& result = out[long_rows[slot] * width + column];
    Sum sum(digits);
    sum.add_from(partial + slot * Sum::kWords * width + column, width);
    sum.add(result);
    result = sum.rounded();
  }
}

// An index that is out of range is in no row, so fewer pairs were placed than were given.
template <class Bits>
__device__ __forceinline__ void spoil(Bits* out, u64 size, const Totals* totals, u64 count) {
  if (totals->pairs == count) return;
  for (u64 i = thread_index(); i < size; i += thread_count()) out[i] = ExactSum<Bits>::kQuietNan;
}

#define KERNELS(dtype, Bits)                                                                   \
  extern "C" __global__ void sum_chunks_##dtype(Bits* out, u64 width, const Totals* totals,    \
                                                u64* partial, const Bits* values,              \
                                                const Chunk* chunks, const u64* order) {       \
    sum_chunks(out, width, totals, partial, values, chunks, order);                            \
  }                                                                                            \
  extern "C" __global__ void finish_long_rows_##dtype(                                         \
      Bits* out, u64 width, const Totals* totals, const u64* partial, const u64* long_rows) {  \
    finish_long_rows(out, width, totals, partial, long_rows);                                  \
  }                                                                                            \
  extern "C" __global__ void spoil_##dtype(Bits* out, u64 size, const Totals* totals,          \
                                           u64 count) {                                        \
    spoil(out, size, totals, count);                                                           \
  }

KERNELS(float32, u32)
KERNELS(float64, u64)
