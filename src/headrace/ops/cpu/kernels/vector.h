// SIMD float vectors of the CPU's width, on GCC's and Clang's vector extensions.
//
// Each helper treats all lanes alike, and the build turns off automatic contraction. So a value is computed by the
// same instructions wherever it falls in a tile, which is what makes the kernels batch-invariant.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_PARTLY _Pragma("GCC unroll 4")  // for a long loop whose counting would take slots from its arithmetic

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8, FLOAT8, INT4, FLOAT4 } Format;

INLINE int64_t format_bits(Format format) { return format >= INT4 ? 4 : format >= INT8 ? 8 : format ? 16 : 32; }
INLINE int64_t format_size(Format format) { return format_bits(format) / 8; }
INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t size, int64_t block) { return (size + block - 1) / block; }

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Ints lane_numbers(void) {
    Ints numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE Floats load(const void *source) {
    Floats vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
}

// The first `count` lanes come from memory, and the others are `fill`.
INLINE Floats load_some(const float *source, int64_t count, float fill) {
    if (count >= LANES) return load(source);
    Floats vector = splat(fill);
    for (int lane = 0; lane < count; lane++) vector[lane] = source[lane];
    return vector;
}

INLINE void store(float *target, Floats vector) { memcpy(target, &vector, sizeof vector); }

INLINE void store_some(float *target, int64_t count, Floats vector) {
    if (count >= LANES) return store(target, vector);
    for (int lane = 0; lane < count; lane++) target[lane] = vector[lane];
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats maximum(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats minimum(Floats a, Floats b) { return choose(a < b, a, b); }

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, sum);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

INLINE float sum_lanes(Floats vector) {
#if LANES == 16
    return _mm512_reduce_add_ps(vector);
#else
    UNROLL for (int width = LANES / 2; width; width /= 2) {
        UNROLL for (int lane = 0; lane < width; lane++) vector[lane] += vector[lane + width];
    }
    return vector[0];
#endif
}

INLINE float max_lanes(Floats vector) {
#if LANES == 16
    return _mm512_reduce_max_ps(vector);
#else
    float best = vector[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) best = vector[lane] > best ? vector[lane] : best;
    return best;
#endif
}

INLINE Floats from_float16(Halves halves) {
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)halves);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)halves);
#else
    Words bits = __builtin_convertvector(halves, Words);
    Floats magnitude = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
    return (Floats)((Words)magnitude | (bits & 0x8000) << 16);
#endif
}

INLINE Floats load_float16(const void *source) {
    Halves halves;
    memcpy(&halves, source, sizeof halves);
    return from_float16(halves);
}

// These two extend the sign. GCC's own conversion goes by halves, and is several times slower.
INLINE Ints load_bytes_as_ints(const void *source) {
#if LANES == 16
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source));
#elif LANES == 8
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source));
#else
    Bytes bytes;
    memcpy(&bytes, source, sizeof bytes);
    return __builtin_convertvector(bytes, Ints);
#endif
}

INLINE Halves load_bytes_as_halves(const void *source) {
#if LANES == 16
    return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(source));
#elif LANES == 8
    return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(source));
#else
    Bytes bytes;
    memcpy(&bytes, source, sizeof bytes);
    return (Halves)__builtin_convertvector(bytes, Shorts);
#endif
}

// The bits of e4m3, moved into a float16, give the value over this.
#define FLOAT8_FACTOR 256.0f

INLINE Floats load_small_float8(const void *source) {
    return from_float16(load_bytes_as_halves(source) << 7 & 0xbfff);
}

// Rounds to nearest even, and saturates rather than make an infinity.
INLINE Halves to_float16(Floats vector) {
    vector = minimum(splat(65504.0f), maximum(splat(-65504.0f), vector));
#if LANES == 16
    return (Halves)_mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
#elif LANES == 8
    return (Halves)_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (Halves)vcvt_f16_f32(vector);
#else
    Words bits = (Words)((Floats)((Words)vector & 0x7fffffff) * 0x1p-112f);
    bits = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    return __builtin_convertvector(bits | ((Words)vector >> 16 & 0x8000), Halves);
#endif
}

// To e4m3, in each lane's low byte. It rounds to nearest even, and saturates.
INLINE Words to_float8(Floats vector) {
    Floats magnitude = minimum((Floats)((Words)vector & 0x7fffffff), splat(448.0f));
    Words bits = (Words)magnitude;
    Words normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    Words subnormal = (Words)(magnitude + 0x1p14f) & 15;  // the sum's last place is 2^-9
    return (Words)choose(magnitude < 0x1p-6f, (Floats)subnormal, (Floats)normal) | ((Words)vector >> 24 & 0x80);
}

// e^x = 2^n * e^r with |r| <= ln 2 / 2, good to about an ulp. Anything below -87 gives exactly zero.
INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
    Floats bounded = minimum(splat(88.0f), x);
    Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(rounder));
    Floats n = shifted - rounder;
    Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
    Floats series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f, 1.0f};
    UNROLL for (int term = 0; term < 7; term++) series = multiply_add(series, r, splat(terms[term]));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0.0f), series * power);
}

// log((1 + s) / (1 - s)), for |s| < 0.18.
INLINE Floats log_ratio(Floats s) {
    Floats series = splat(2.0f / 9);
    const float terms[] = {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
    UNROLL for (int term = 0; term < 4; term++) series = multiply_add(series, s * s, splat(terms[term]));
    return series * s;
}

// For positive normal x = 2^n * m, with m between the square roots of 1/2 and 2.
INLINE Floats logarithm(Floats x) {
    Ints n = ((Ints)x - 0x3f3504f3) >> 23;
    Floats m = (Floats)((Words)x - ((Words)n << 23));
    return multiply_add(__builtin_convertvector(n, Floats), splat(0.693147181f), log_ratio((m - 1.0f) / (m + 1.0f)));
}
