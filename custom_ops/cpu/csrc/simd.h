// One vector type for AVX-512, AVX2, NEON and any other CPU, so that each loop is written once.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define AWQ_INLINE inline __attribute__((always_inline))
#define AWQ_UNROLL _Pragma("GCC unroll 16")
// Integer sums may be reordered, and compilers then compute all the terms first and run out of registers.
#if defined(__AVX2__)
#define AWQ_KEEP_ORDER(sum) asm("" : "+v"(sum))
#else
#define AWQ_KEEP_ORDER(sum)
#endif

namespace awq {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

#if defined(__AVX512F__)
#define AWQ_X86(name) _mm512_##name
typedef __m512i Raw;
#elif defined(__AVX2__)
#define AWQ_X86(name) _mm256_##name
typedef __m256i Raw;
#endif

constexpr int64_t round_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

template <class V>
AWQ_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
AWQ_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// For one of a few long runs of memory that are read side by side, which is the fastest way for a core to read.
constexpr int kStreamAhead = 2048;
AWQ_INLINE void prefetch_stream(const void* now) { __builtin_prefetch(static_cast<const char*>(now) + kStreamAhead, 0, 2); }

AWQ_INLINE Vec splat(float value) { return value - Vec{}; }
AWQ_INLINE Vec to_float(Words small) { return __builtin_convertvector((Ints)small, Vec); }

#if defined(__AVX512F__)
AWQ_INLINE Words extend(Halves v) { return (Words)_mm512_cvtepu16_epi32((__m256i)v); }
AWQ_INLINE Words extend_bytes(const uint8_t* from) { return (Words)_mm512_cvtepu8_epi32(read<__m128i>(from)); }
AWQ_INLINE Vec from_f16(Halves v) { return _mm512_cvtph_ps((__m256i)v); }
AWQ_INLINE Halves to_f16(Vec v) { return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
AWQ_INLINE bool any(Ints mask) { return _mm512_movepi32_mask((Raw)mask); }
AWQ_INLINE float sum(Vec v) { return _mm512_reduce_add_ps(v); }
#elif defined(__AVX2__)
AWQ_INLINE Words extend(Halves v) { return (Words)_mm256_cvtepu16_epi32((__m128i)v); }
AWQ_INLINE Words extend_bytes(const uint8_t* from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
AWQ_INLINE Vec from_f16(Halves v) { return _mm256_cvtph_ps((__m128i)v); }
AWQ_INLINE Halves to_f16(Vec v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
AWQ_INLINE bool any(Ints mask) { return _mm256_movemask_ps((Vec)mask); }
AWQ_INLINE float sum(Vec v) {
  __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  four += _mm_movehl_ps(four, four);
  return four[0] + four[1];
}
#elif defined(__aarch64__)
AWQ_INLINE Words extend(Halves v) { return vmovl_u16(v); }
AWQ_INLINE Words extend_bytes(const uint8_t* from) { return extend(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(read<uint32_t>(from))))); }
AWQ_INLINE Vec from_f16(Halves v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
AWQ_INLINE Halves to_f16(Vec v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
AWQ_INLINE bool any(Ints mask) { return vmaxvq_u32((Words)mask); }
AWQ_INLINE float sum(Vec v) { return vaddvq_f32(v); }
#else
AWQ_INLINE Words extend(Halves v) { return __builtin_convertvector(v, Words); }
AWQ_INLINE Words extend_bytes(const uint8_t* from) { return __builtin_convertvector(read<Bytes>(from), Words); }
AWQ_INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
AWQ_INLINE float sum(Vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }

AWQ_INLINE Vec from_f16(Halves v) {
  const Words bits = extend(v), size = bits & 0x7FFF;
  Words wide = (size << 13) + (112 << 23);
  wide = size >= 0x7C00 ? wide | 0x7F800000 : wide;
  wide = size < 0x0400 ? (Words)(to_float(size) * 0x1p-24f) : wide;
  return (Vec)(wide | (bits & 0x8000) << 16);
}

AWQ_INLINE Halves to_f16(Vec v) {
  const Words bits = (Words)v, size = bits & 0x7FFFFFFF;
  Words half = (size - (112 << 23) + 0x0FFF + (size >> 13 & 1)) >> 13;
  half = size < (113 << 23) ? (Words)((Vec)size + 0.5f) - (126 << 23) : half;  // the addition rounds a subnormal
  half = size >= (143 << 23) ? Words{} + 0x7C00 : half;
  half = size > 0x7F800000 ? Words{} + 0x7E00 : half;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
}
#endif

// a * b + c. Left to itself, a compiler may round once in one loop and twice in another that must give the same bits.
// On ARM the build forbids it to fuse anything else.
AWQ_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX2__)
  return AWQ_X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

constexpr int kGemmRows = 6, kGemmVectors = kRegisters / 8, kBand = kGemmVectors * kLanes, kTileVectors = kTile / kLanes;

template <int R, class Body>
AWQ_INLINE void with_rows(int64_t count, int64_t first, const Body& body) {
  if (count == R) body.template operator()<R>(first);
  else if constexpr (R > 1) with_rows<R - 1>(count, first, body);
}

// Calls `body<R>(first)` for `rows` rows in groups of about equal size, since a small group would wait for its sums.
template <int Most, class Body>
AWQ_INLINE void in_groups(int64_t rows, const Body& body) {
  for (int64_t first = 0, count; first < rows; first += count) {
    const int64_t left = rows - first;
    with_rows<Most>(count = left >= 2 * Most ? Most : left > Most ? (left + 1) / 2 : left, first, body);
  }
}

// sums += a [R, depth] @ b [depth, V vectors]. Each sum takes its terms in order, whatever R and V are.
template <int R, int V>
AWQ_INLINE void gemm_block(const float* a, int64_t a_stride, const float* b, int64_t b_stride, int64_t depth, Vec (&sums)[R][V]) {
  for (int64_t k = 0; k < depth; ++k, b += b_stride)
    AWQ_UNROLL for (int r = 0; r < R; ++r)
      AWQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = multiply_add(read<Vec>(b + v * kLanes), splat(a[r * a_stride + k]), sums[r][v]);
}

AWQ_INLINE void transpose(Vec (&rows)[kLanes]) {
#if defined(__AVX2__)
  AWQ_UNROLL for (int i = 0; i < kLanes; i += 4) {  // each square of four by four
    const Vec a = AWQ_X86(unpacklo_ps)(rows[i], rows[i + 1]), b = AWQ_X86(unpackhi_ps)(rows[i], rows[i + 1]);
    const Vec c = AWQ_X86(unpacklo_ps)(rows[i + 2], rows[i + 3]), d = AWQ_X86(unpackhi_ps)(rows[i + 2], rows[i + 3]);
    rows[i] = AWQ_X86(shuffle_ps)(a, c, 0x44), rows[i + 1] = AWQ_X86(shuffle_ps)(a, c, 0xEE);
    rows[i + 2] = AWQ_X86(shuffle_ps)(b, d, 0x44), rows[i + 3] = AWQ_X86(shuffle_ps)(b, d, 0xEE);
  }
  AWQ_UNROLL for (int i = 0; i < 4; ++i) {  // then the squares themselves
#if defined(__AVX512F__)
    const Vec a = _mm512_shuffle_f32x4(rows[i], rows[i + 4], 0x88), b = _mm512_shuffle_f32x4(rows[i], rows[i + 4], 0xDD);
    const Vec c = _mm512_shuffle_f32x4(rows[i + 8], rows[i + 12], 0x88), d = _mm512_shuffle_f32x4(rows[i + 8], rows[i + 12], 0xDD);
    rows[i] = _mm512_shuffle_f32x4(a, c, 0x88), rows[i + 4] = _mm512_shuffle_f32x4(b, d, 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(a, c, 0xDD), rows[i + 12] = _mm512_shuffle_f32x4(b, d, 0xDD);
#else
    const Vec a = rows[i], b = rows[i + 4];
    rows[i] = _mm256_permute2f128_ps(a, b, 0x20), rows[i + 4] = _mm256_permute2f128_ps(a, b, 0x31);
#endif
  }
#elif defined(__aarch64__)
  const float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
  AWQ_UNROLL for (int half = 0; half < 2; ++half) {
    rows[2 * half] = vzip1q_f32(even.val[half], odd.val[half]);
    rows[2 * half + 1] = vzip2q_f32(even.val[half], odd.val[half]);
  }
#else
  const Vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  AWQ_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = Vec{a[i], b[i], c[i], d[i]};
#endif
}

AWQ_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

AWQ_INLINE float largest(Vec v) {
  float peak = v[0];
  AWQ_UNROLL for (int lane = 1; lane < kLanes; ++lane) peak = std::max<float>(peak, v[lane]);
  return peak;
}

AWQ_INLINE Halves to_bf16(Vec v) {
  const Words bits = (Words)v, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Words{} + 0x7FC0, Halves);
}

template <Type T>
AWQ_INLINE Vec load(const void* base, int64_t at) {
  if constexpr (T == Type::f32) return read<Vec>(static_cast<const float*>(base) + at);
  const Halves halves = read<Halves>(static_cast<const uint16_t*>(base) + at);
  return T == Type::f16 ? from_f16(halves) : (Vec)(extend(halves) << 16);
}

AWQ_INLINE Vec load(Floats from, int64_t at) {
  if (from.type == Type::f16) return load<Type::f16>(from.data, at);
  return from.type == Type::bf16 ? load<Type::bf16>(from.data, at) : load<Type::f32>(from.data, at);
}

// The first `count` lanes, with zeros in the rest.
AWQ_INLINE Vec load(Floats from, int64_t at, int64_t count) {
  if (count >= kLanes) return load(from, at);
  Vec staged{};
  std::memcpy(&staged, (from + at).data, count * (from.type == Type::f32 ? 4 : 2));
  return load({&staged, from.type}, 0);
}

AWQ_INLINE void store(Floats to, int64_t at, int64_t count, Vec v) {
  void* target = (to + at).data;
  if (to.type == Type::f32) return count >= kLanes ? write(target, v) : void(std::memcpy(target, &v, 4 * count));
  const Halves halves = to.type == Type::f16 ? to_f16(v) : to_bf16(v);
  return count >= kLanes ? write(target, halves) : void(std::memcpy(target, &halves, 2 * count));
}

// The coefficient of the highest power comes first.
template <int N>
AWQ_INLINE Vec polynomial(Vec x, const float (&coefficients)[N]) {
  Vec total = splat(coefficients[0]);
  AWQ_UNROLL for (int i = 1; i < N; ++i) total = total * x + coefficients[i];
  return total;
}

// e^x within 2 ulp; zero below -87, and held at e^88 above that.
AWQ_INLINE Vec exponential(Vec x) {
  const Vec bounded = x > 88.f ? splat(88.f) : x;
  const Vec shifted = bounded * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
  const Vec r = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;
  const Vec series = polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f});
  return x < -87.f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
}

__attribute__((noinline)) inline Vec gelu(Vec x, bool with_tanh) {
  if (with_tanh) return x / (1.f + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
  // erfc within 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun.
  const Vec z = larger(x, -x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
  const Vec erfc = t * polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) * exponential(-z * z);
  return x * (x < 0.f ? .5f * erfc : 1.f - .5f * erfc);
}

AWQ_INLINE Vec activate(Vec x, Activation activation) {
  return activation == Activation::silu ? x / (1.f + exponential(-x)) : gelu(x, activation == Activation::gelu_tanh);
}

// Uninitialised items that start on a cache line. A few lie on the stack: in a small kernel, malloc would take a tenth of the time.
template <class T = float>
class Scratch {
 public:
  explicit Scratch(int64_t count) : heap_(count * sizeof(T) > sizeof local_ ? new char[count * sizeof(T) + 64] : nullptr) {}
  T* get() const { return reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(heap_ ? heap_.get() : local_), 64)); }

 private:
  std::unique_ptr<char[]> heap_;
  alignas(64) mutable char local_[24 << 10];
};

#define AWQ_TYPED(function, of) (of.type == Type::f16 ? function<Type::f16> : of.type == Type::bf16 ? function<Type::bf16> : function<Type::f32>)

}  // namespace awq
