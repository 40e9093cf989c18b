// exp, sigmoid and tanh: the operations of gpuops/_numpy/activations.py, which explains them.

#include "real.cuh"

template <class R>
struct Format;

template <>
struct Format<Real32> {
  static constexpr int degree = 7;
  static constexpr double limit = 105, shift = 0x1.8p23;
  static constexpr double ln2_high = 0x1.62e4p-1, ln2_low = 0x1.7f7d1cp-20;

  __device__ static int exponent(Real32 shifted) {
    return __float_as_uint(shifted.value) - __float_as_uint(shift);
  }
  __device__ static float power_of_two(int n) { return __uint_as_float(unsigned(n + 127) << 23); }
};

template <>
struct Format<Real64> {
  static constexpr int degree = 13;
  static constexpr double limit = 746, shift = 0x1.8p52;
  static constexpr double ln2_high = 0x1.62e42fefa2p-1, ln2_low = 0x1.9ef35793c7673p-41;

  __device__ static int exponent(Real64 shifted) { return __double2loint(shifted.value); }
  __device__ static double power_of_two(int n) { return __hiloint2double((n + 1023u) << 20, 0); }
};

__device__ constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// Terms `power` and up of the Taylor series of exp(x), over x to that power.
template <int power, class R>
__device__ __forceinline__ R series(R x) {
  constexpr R coefficient = 1 / factorial(power);
  if constexpr (power == Format<R>::degree) {
    return coefficient;
  } else {
    return series<power + 1>(x) * x + coefficient;
  }
}

// exp(x) is (fraction + 1) * first * second.
template <class R>
struct Reduced {
  R fraction, first, second;

  __device__ __forceinline__ explicit Reduced(R x) {
    using F = Format<R>;
    x = if_at_most(x, -F::limit, -F::limit, x);
    x = if_at_most(F::limit, x, F::limit, x);
    const R shifted = x * 0x1.71547652b82fep+0 + F::shift;
    const R whole = shifted - F::shift;
    const R rest = x - whole * F::ln2_high - whole * F::ln2_low;
    const int exponent = F::exponent(shifted), half = exponent >> 1;
    fraction = series<2>(rest) * rest * rest + rest;
    first.value = F::power_of_two(half);
    second.value = F::power_of_two(exponent - half);
  }
};

template <class T>
__device__ __forceinline__ Real<T> exp(Real<T> x) {
  const Reduced<Real<T>> reduced(x);
  return (reduced.fraction + 1) * reduced.first * reduced.second;
}

template <class T>
__device__ __forceinline__ Real<T> sigmoid(Real<T> x) {
  const Real<T> small = exp(sign_onto(-1, x));
  return if_at_most(x, 0, small, 1) / (small + 1);
}

template <class T>
__device__ __forceinline__ Real<T> tanh(Real<T> x) {
  const Reduced<Real<T>> reduced(sign_onto(1, x) * -2);
  const Real<T> scale = reduced.first * reduced.second;
  const Real<T> expm1 = scale * reduced.fraction + (scale - 1);
  return sign_onto(x, expm1 / (expm1 + 2));
}

template <class T>
__device__ __forceinline__ Real<T> relu(Real<T> x) {
  return if_at_most(x, 0, 0, x);
}
