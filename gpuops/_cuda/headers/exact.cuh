// Arithmetic that rounds as NumPy's does. It is inline PTX because CuPy compiles with -ftz=true,
// under which even __fmul_rn flushes subnormals, and because inline PTX is never fused.

struct Half {
  unsigned short bits;
};

struct BFloat {
  unsigned short bits;
};

__device__ __forceinline__ float mul(float a, float b) {
  float r;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
}

__device__ __forceinline__ double mul(double a, double b) {
  double r;
  asm("mul.rn.f64 %0, %1, %2;" : "=d"(r) : "d"(a), "d"(b));
  return r;
}

// Multiplies in float32, then rounds to float16.
__device__ __forceinline__ Half mul(Half a, float b) {
  float wide;
  Half r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(a.bits));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r.bits) : "f"(mul(wide, b)));
  return r;
}

// Multiplies in float32, then rounds to bfloat16. In integers, since sm_75 has no such conversion.
__device__ __forceinline__ BFloat mul(BFloat a, float b) {
  const unsigned bits = __float_as_uint(mul(__uint_as_float(unsigned(a.bits) << 16), b));
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return {static_cast<unsigned short>(is_nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
