#include "tune/diagnosis/diagnosis.h"

#include <gtest/gtest.h>

#include <random>
#include <stdexcept>
#include <string>

#include "tune/diagnosis/csv.h"
#include "tune/diagnosis/names.h"
#include "tune/diagnosis/text.h"
#include "tune/index/index.h"

namespace treefold::tune {
namespace {

constexpr std::string_view kListing = R"(
code for sm_90a
Function : _Z4loopPf
/*0000*/ LDG.E.64 R2, desc[UR4][R8.64] ;
/*0010*/ FFMA R4, R2, R3, R4 ;
/*0020*/ FFMA R5, R4, R3, R5 ;
/*0030*/ @P0 BRA 0x10 ;
/*0040*/ EXIT ;
/*0050*/ BRA 0x0 ;
)";

constexpr std::string_view kPages = R"csv(==PROF== Connected
ID|Kernel Name|CC|gpu__time_duration.sum|launch__grid_size
|||us|
0|loop(float *)|9.0|1,234.5|7
Kernel Name|loop(float *)|
Address|Source|# Samples|Instructions Executed|stall_long_sb
0x100|LDL R2, [R1]|10|5|0
0x110|@P0 FADD R3, R2, R2|200|5|190
ptxas info    : Compiling entry function '_Z4loopPf' for 'sm_90a'
ptxas info    : Function properties for _Z4loopPf
    8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads
)csv";

Profile profile_of(std::string_view text) {
  Profile profile;
  std::vector<Cells> rows;
  for (std::string_view rest = text; !rest.empty();) {
    Cells& cells = rows.emplace_back();
    for (std::string_view line = take_until(rest, '\n'); !line.empty();) {
      cells.push_back(take_until(line, '|'));
    }
  }
  read_ncu_csv(rows, profile);
  read_sass(text, profile);
  read_ptxas_log(text, profile);
  profile.finish();
  return profile;
}

TEST(Diagnosis, NumbersInAnyLocale) {
  Numbers numbers;
  for (const char* cell : {"127.0.0.1", "10.0.0.100", "9.0", "(256, 1, 1)", "python3.12"}) {
    numbers.learn_from(cell);
  }
  EXPECT_EQ(numbers.parse("1,234.5"), 1234.5);
  EXPECT_EQ(numbers.parse("1.234,5"), 1234.5);
  EXPECT_EQ(numbers.parse("1.5E+03"), 1500);
  EXPECT_EQ(numbers.parse("1.024"), 1024);
  EXPECT_EQ(numbers.parse("n/a"), std::nullopt);
  numbers.learn_from("0,25");
  EXPECT_EQ(numbers.parse("1,024"), 1.024);
  numbers.learn_from("0.25");
  EXPECT_THROW(static_cast<void>(numbers.parse("1,024")), std::invalid_argument);
  EXPECT_DOUBLE_EQ(unit_scale("usecond"), 1e-6);
  EXPECT_DOUBLE_EQ(unit_scale("Gbyte/s"), 1e9);
  EXPECT_DOUBLE_EQ(unit_scale("cycle/nsecond"), 1e9);
}

TEST(Diagnosis, SpellingsOfANameShareAnOutline) {
  EXPECT_EQ(outline("void a::(anonymous namespace)::f<true, 2ul>(float const*)"), "f<1,2>");
  EXPECT_EQ(outline("void <unnamed>::f<(bool)1, 2>(const float *)"), "f<1,2>");
}

TEST(Diagnosis, LoopsWeighMoreAndRarePathsNothing) {
  const Code code = profile_of(kListing).kernels.at(0).code;
  EXPECT_EQ(code.at(0).executed, 1);
  EXPECT_EQ(code.at(1).executed, 16);
  EXPECT_EQ(code.at(4).executed, 1);
  EXPECT_EQ(code.at(5).executed, 0);
  EXPECT_TRUE(code.at(1).multiplies_loads);
  EXPECT_FALSE(code.at(2).multiplies_loads);
}

constexpr std::string_view kAddresses = R"(
Function : strides
/*0000*/ S2R R0, SR_TID.X ;
/*0010*/ HFMA2.MMA R1, -RZ, RZ, 0, 2.384185791015625e-07 ;
/*0020*/ IMAD.WIDE R2, R0, R1, c[0x0][0x160] ;
/*0030*/ LDG.E R4, [R2.64] ;
/*0040*/ IMAD R5, R0, c[0x0][0x170], RZ ;
/*0050*/ LEA R6, P0, R5, c[0x0][0x168], 0x2 ;
/*0060*/ STG.E [R6.64], R4 ;
/*0070*/ IMAD.WIDE R8, R4, 0x80, R2 ;
/*0080*/ LDG.E R9, [R8.64] ;
/*0090*/ SHF.L.U32 R7, R0, 0x5, RZ ;
/*00a0*/ LDS R9, [R7.X4+0x10] ;
/*00b0*/ LDS.128 R12, [R7] ;
/*00c0*/ LOP3.LUT R7, R7, R0, RZ, 0x3c, !PT ;
/*00d0*/ LDS R9, [R7.X4] ;
/*00e0*/ LDS R9, [R5.X4] ;
/*00f0*/ @P0 BRA 0x120 ;
/*0100*/ SHF.L.U32 R0, R0, 0x5, RZ ;
/*0110*/ BRA 0x130 ;
/*0120*/ LDS R9, [R0.X4] ;
)";

TEST(Diagnosis, AddressesShowTheirWaste) {
  const Code code = profile_of(kAddresses).kernels.at(0).code;
  EXPECT_EQ(code.at(3).waste, 1);    // neighbours
  EXPECT_EQ(code.at(6).waste, 8);    // a row apart
  EXPECT_EQ(code.at(8).waste, 1);    // depends on data
  EXPECT_EQ(code.at(10).waste, 32);  // one bank
  EXPECT_EQ(code.at(11).waste, 2);   // eight lanes at a time, 32 bytes apart
  EXPECT_EQ(code.at(13).waste, 1);   // swizzled
  EXPECT_EQ(code.at(14).waste, 1);   // the pitch is an argument
  EXPECT_EQ(code.at(18).waste, 1);   // the shift is in the other arm
}

TEST(Diagnosis, AWaitIsBlamedOnTheLoad) {
  const Profile profile = profile_of(kPages);
  ASSERT_EQ(profile.kernels.size(), 1);
  EXPECT_DOUBLE_EQ(profile.kernels[0].seconds, 1234.5e-6);
  EXPECT_EQ(profile.kernels[0].code.at(0).blame, 200);
  EXPECT_EQ(profile.kernels[0].code.at(1).blame, 10);
}

// The sanitizers watch this one.
TEST(Diagnosis, DamagedTextIsReadOrRefused) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int read = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = std::string(kPages) + std::string(kListing) + std::string(kAddresses);
    for (int edit = 0; edit < 6; ++edit) {
      const std::string piece = text.substr(random() % text.size(), random() % 12);
      text.replace(random() % text.size(), random() % 12, piece);
    }
    CodeIndex index;
    index.add("a.h", text);
    EXPECT_LE(index.search("loop", 2).size(), 2);
    try {
      const Profile profile = profile_of(text);
      for (const Report& report : Diagnosis(profile).run({}, {})) EXPECT_GT(report.finding.gain, 1);
      ++read;
    } catch (const std::invalid_argument& error) {
      EXPECT_TRUE(contains_any(error.what(), {"line ", "ambiguous"}));
    }
  }
  EXPECT_GT(read, 1500);
}

}  // namespace
}  // namespace treefold::tune
