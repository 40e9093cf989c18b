// A float or double whose every operation rounds as NumPy's does, so that a formula reads the same
// here as there. All are inline PTX, which is never fused, and which CuPy's -ftz=true does not
// reach: under it even the compiler's comparisons and changes of sign take a subnormal for zero.

template <class T>
struct Real {
  T value;

  Real() = default;
  __device__ constexpr Real(double constant) : value(T(constant)) {}
};

#define BINARY(function, instruction, T, ptx, r)                                                 \
  __device__ __forceinline__ Real<T> function(Real<T> a, Real<T> b) {                            \
    Real<T> result;                                                                              \
    asm(instruction ptx " %0, %1, %2;" : "=" r(result.value) : r(a.value), r(b.value));          \
    return result;                                                                               \
  }

#define OPERATIONS(T, ptx, r)                                                                    \
  BINARY(operator+, "add.rn", T, ptx, r)                                                         \
  BINARY(operator-, "sub.rn", T, ptx, r)                                                         \
  BINARY(operator*, "mul.rn", T, ptx, r)                                                         \
  BINARY(operator/, "div.rn", T, ptx, r)                                                         \
  /* The sign of a, on the magnitude of b. */                                                    \
  BINARY(sign_onto, "copysign", T, ptx, r)                                                       \
  /* a <= b ? yes : no */                                                                        \
  __device__ __forceinline__ Real<T> if_at_most(Real<T> a, Real<T> b, Real<T> yes, Real<T> no) { \
    Real<T> result;                                                                              \
    asm("{ .reg .pred p; setp.le" ptx " p, %1, %2; selp" ptx " %0, %3, %4, p; }"                 \
        : "=" r(result.value)                                                                    \
        : r(a.value), r(b.value), r(yes.value), r(no.value));                                    \
    return result;                                                                               \
  }

OPERATIONS(float, ".f32", "f")
OPERATIONS(double, ".f64", "d")

#undef OPERATIONS
#undef BINARY

using Real32 = Real<float>;
using Real64 = Real<double>;
