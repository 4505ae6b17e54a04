// The widest vector of floats that this file's compiler flags allow, and functions of it.
//
// Only files compiled for each instruction set include this. Everything has internal linkage, or
// the linker could hand one instruction set's copy of a function to another's callers.
#pragma once

#include <cstdint>
#include <cstring>
#include <numbers>

namespace treefold::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

#ifdef __AVX512F__
constexpr int32_t kLanes = 16;
constexpr int32_t kRegisters = 32;
#elif defined(__AVX2__)
constexpr int32_t kLanes = 8;
constexpr int32_t kRegisters = 16;
#elif defined(__aarch64__)
constexpr int32_t kLanes = 4;
constexpr int32_t kRegisters = 32;
#else
constexpr int32_t kLanes = 4;
constexpr int32_t kRegisters = 16;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Bits = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using HalfBits = uint16_t __attribute__((vector_size(kLanes * sizeof(uint16_t))));

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof(vector)); }

inline Vector splat(float value) { return value - Vector{}; }
inline Bits to_bits(Vector vector) { return __builtin_bit_cast(Bits, vector); }
inline Vector from_bits(Bits bits) { return __builtin_bit_cast(Vector, bits); }

// Both give `b` if either is NaN.
inline Vector max(Vector a, Vector b) { return a > b ? a : b; }
inline Vector min(Vector a, Vector b) { return a < b ? a : b; }

constexpr uint32_t kSignBit = 0x8000'0000;
constexpr uint32_t kInfinityBits = 0x7f80'0000;
constexpr int32_t kFractionBits = 23;

// 2^x = power * (1 + excess), where `power` is a whole power of two. For |x| < 127.
struct Exponential {
  Vector power;
  Vector excess;

  explicit Exponential(Vector x) {
    // Adding this rounds to an integer, and leaves it, with the exponent's bias, in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Vector rounded = x + kRounder;
    power = from_bits(to_bits(rounded) << kFractionBits);
    // A minimax fit of (2^f - 1) / f on [-1/2, 1/2].
    const Vector f = x - (rounded - kRounder);
    excess = f * 0.000154035122F + 0.00133907353F;
    excess = f * excess + 0.00961823761F;
    excess = f * excess + 0.0555035733F;
    excess = f * excess + 0.240226492F;
    excess = f * excess + std::numbers::ln2_v<float>;
    excess *= f;
  }
};

// 2^x for x < 127. Tiny results are 0, or their products would be denormal, which is slow.
inline Vector exp2(Vector x) {
  constexpr float kSmallest = -100;
  const Exponential e(x);
  return x < kSmallest ? Vector{} : e.power * e.excess + e.power;
}

// By way of e^2x - 1, so that it is accurate near 0, where most capped logits lie.
inline Vector tanh(Vector x) {
  constexpr float kSaturated = 10;
  constexpr float kTwiceLog2E = 2.885390082F;
  const Exponential e(min(splat(kSaturated), from_bits(to_bits(x) & ~kSignBit)) * kTwiceLog2E);
  const Vector expm1 = e.power * e.excess + (e.power - 1.0F);
  return from_bits(to_bits(expm1 / (expm1 + 2.0F)) | (to_bits(x) & kSignBit));
}

// The formats in which tensors are stored. Narrowing rounds to the nearest, and ties to even.
struct Float32 {
  using Element = float;
  using Elements = Vector;
  static Vector widen(Vector x) { return x; }
  static Vector narrow(Vector x) { return x; }
};

// Drops the low `count` bits.
inline Bits round_off(Bits bits, int32_t count) {
  return (bits + ((1U << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

struct BFloat16 {
  using Element = uint16_t;
  using Elements = HalfBits;
  static constexpr uint32_t kNan = 0x7fc0;

  static Vector widen(HalfBits x) { return from_bits(__builtin_convertvector(x, Bits) << 16); }

  static HalfBits narrow(Vector x) {
    const Bits bits = to_bits(x);
    const Bits half = (bits & ~kSignBit) > kInfinityBits ? Bits{} + kNan : round_off(bits, 16);
    return __builtin_convertvector(half, HalfBits);
  }
};

struct Float16 {
  using Element = uint16_t;
  using Elements = HalfBits;
  static constexpr uint32_t kSign = 0x8000;
  static constexpr uint32_t kSmallestNormal = 0x0400;
  static constexpr uint32_t kInfinity = 0x7c00;
  static constexpr uint32_t kNan = 0x7e00;
  static constexpr int32_t kDroppedBits = kFractionBits - 10;
  static constexpr uint32_t kBiasGap = (127 - 15) << kFractionBits;
  // A float32 just above this has float16's denormal spacing, and counts such steps in its low
  // bits.
  static constexpr float kDenormalBase = 0.5F;

  static Vector widen(HalfBits x) {
    const Bits half = __builtin_convertvector(x, Bits);
    const Bits size = half & ~kSign;
    const Vector denormal = from_bits(to_bits(splat(kDenormalBase)) + size) - kDenormalBase;
    Bits bits = size < kSmallestNormal ? to_bits(denormal) : (size << kDroppedBits) + kBiasGap;
    bits = size < kInfinity ? bits : bits | kInfinityBits;
    return from_bits(bits | ((half & kSign) << 16));
  }

  static HalfBits narrow(Vector x) {
    const Bits size = to_bits(x) & ~kSignBit;
    const Bits denormal = to_bits(from_bits(size) + kDenormalBase) - to_bits(splat(kDenormalBase));
    Bits half = size < (kSmallestNormal << kDroppedBits) + kBiasGap
                    ? denormal
                    : round_off(size - kBiasGap, kDroppedBits);
    half = half < kInfinity ? half : Bits{} + kInfinity;
    half = size > kInfinityBits ? Bits{} + kNan : half;
    return __builtin_convertvector(half | ((to_bits(x) & kSignBit) >> 16), HalfBits);
  }
};

}  // namespace
}  // namespace treefold::cpu
