// One wgmma instruction for each width of accumulator. Inline PTX must name every register, so
// the operand lists are built up by macros, eight registers at a time.
#pragma once

#include "gpu/fragment.cuh"

// clang-format off
#define TREEFOLD_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

#define TREEFOLD_VALUES_16 TREEFOLD_EIGHT(0)
#define TREEFOLD_VALUES_32 TREEFOLD_VALUES_16, TREEFOLD_EIGHT(8)
#define TREEFOLD_VALUES_48 TREEFOLD_VALUES_32, TREEFOLD_EIGHT(16)
#define TREEFOLD_VALUES_64 TREEFOLD_VALUES_48, TREEFOLD_EIGHT(24)
#define TREEFOLD_VALUES_80 TREEFOLD_VALUES_64, TREEFOLD_EIGHT(32)
#define TREEFOLD_VALUES_96 TREEFOLD_VALUES_80, TREEFOLD_EIGHT(40)
#define TREEFOLD_VALUES_112 TREEFOLD_VALUES_96, TREEFOLD_EIGHT(48)
#define TREEFOLD_VALUES_128 TREEFOLD_VALUES_112, TREEFOLD_EIGHT(56)
#define TREEFOLD_VALUES_144 TREEFOLD_VALUES_128, TREEFOLD_EIGHT(64)
#define TREEFOLD_VALUES_160 TREEFOLD_VALUES_144, TREEFOLD_EIGHT(72)
#define TREEFOLD_VALUES_176 TREEFOLD_VALUES_160, TREEFOLD_EIGHT(80)
#define TREEFOLD_VALUES_192 TREEFOLD_VALUES_176, TREEFOLD_EIGHT(88)
#define TREEFOLD_VALUES_208 TREEFOLD_VALUES_192, TREEFOLD_EIGHT(96)
#define TREEFOLD_VALUES_224 TREEFOLD_VALUES_208, TREEFOLD_EIGHT(104)
#define TREEFOLD_VALUES_240 TREEFOLD_VALUES_224, TREEFOLD_EIGHT(112)
#define TREEFOLD_VALUES_256 TREEFOLD_VALUES_240, TREEFOLD_EIGHT(120)

#define TREEFOLD_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TREEFOLD_NAMES_32 TREEFOLD_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TREEFOLD_NAMES_48 TREEFOLD_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TREEFOLD_NAMES_64 TREEFOLD_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TREEFOLD_NAMES_80 TREEFOLD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TREEFOLD_NAMES_96 TREEFOLD_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TREEFOLD_NAMES_112 TREEFOLD_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define TREEFOLD_NAMES_128 TREEFOLD_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define TREEFOLD_NAMES_144 TREEFOLD_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define TREEFOLD_NAMES_160 TREEFOLD_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define TREEFOLD_NAMES_176 TREEFOLD_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TREEFOLD_NAMES_192 TREEFOLD_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TREEFOLD_NAMES_208 TREEFOLD_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define TREEFOLD_NAMES_224 TREEFOLD_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define TREEFOLD_NAMES_240 TREEFOLD_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define TREEFOLD_NAMES_256 TREEFOLD_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define TREEFOLD_ISSUE_AS(type, n, operands, ...)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type     \
               " {" TREEFOLD_NAMES_##n "}, " operands ";"                          \
               : TREEFOLD_VALUES_##n : __VA_ARGS__)

#define TREEFOLD_ISSUE(...)                                                        \
  if constexpr (std::is_same_v<T, __half>) TREEFOLD_ISSUE_AS("f16", __VA_ARGS__);  \
  else TREEFOLD_ISSUE_AS("bf16", __VA_ARGS__)

// d = a b + (kAdd ? d : 0), with `a` in shared memory or in four registers. i0 to i6 are the
// operand numbers that follow d's.
#define TREEFOLD_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                            \
  template <class T, int kAdd, int kTransposeA, int kTransposeB>                                 \
  TREEFOLD_DEVICE void wgmma(gpu::Fragment<n>& d, uint64_t a, uint64_t b) {                      \
    TREEFOLD_ISSUE(n, "%" #i0 ", %" #i1 ", %" #i2 ", 1, 1, %" #i3 ", %" #i4,                     \
                   "l"(a), "l"(b), "n"(kAdd), "n"(kTransposeA), "n"(kTransposeB));               \
  }                                                                                              \
  template <class T, int kAdd, int, int kTransposeB>                                             \
  TREEFOLD_DEVICE void wgmma(gpu::Fragment<n>& d, const uint32_t* a, uint64_t b) {               \
    TREEFOLD_ISSUE(n, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 ", 1, 1, %" #i6, \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd),                \
                   "n"(kTransposeB));                                                            \
  }

namespace treefold::sm90 {

TREEFOLD_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TREEFOLD_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
TREEFOLD_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TREEFOLD_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
TREEFOLD_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TREEFOLD_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
TREEFOLD_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TREEFOLD_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
TREEFOLD_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TREEFOLD_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace treefold::sm90
// clang-format on
