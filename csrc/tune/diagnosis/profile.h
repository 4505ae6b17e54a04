// All that is known of one run of a program, gathered from any mix of sources.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tune/diagnosis/code.h"

namespace treefold::tune {

// By ncu's raw names, in seconds, bytes, cycles and percent.
using Metrics = std::map<std::string, double, std::less<>>;

inline constexpr std::string_view kDuration = "gpu__time_duration.sum";

double metric(const Metrics& metrics, std::string_view name, double otherwise = 0);

// What ptxas said of a kernel.
struct Compilation {
  int64_t registers = 0;
  int64_t stack_bytes = 0;
  int64_t spilled_bytes = 0;
  std::string serialisation;  // its reason for serialising wgmma
};

struct Kernel {
  std::string name;
  std::string symbol;        // as first read, so perhaps mangled
  int32_t architecture = 0;  // 90 for Hopper; 0 if unknown

  // As the readers found them.
  std::map<int64_t, Metrics> counted_launches;  // by ncu's ID
  std::vector<Code> counted_codes;
  std::map<int64_t, SourceLine> counted_lines;  // by address
  std::optional<Compilation> compilation;

  // Of its longest launch.
  Metrics metrics;
  Code code;
  bool counted = false;  // ncu counted each instruction

  double seconds = 0;  // of all its launches
  int64_t launches = 0;
};

// A kernel or a copy on the GPU, or a call into CUDA on the host.
struct Event {
  enum class Kind : uint8_t { kKernel, kCopy, kCall };
  Kind kind = Kind::kKernel;
  std::string name;
  double start = 0;
  double seconds = 0;
  int64_t blocks = 0;
  int64_t block_threads = 0;
  int64_t registers = 0;
  int64_t shared_bytes = 0;

  [[nodiscard]] double end() const { return start + seconds; }
};

// The limits are those of one multiprocessor.
struct Device {
  std::string name;
  int64_t architecture = 0;
  int64_t multiprocessors = 0;
  int64_t threads = 0;
  int64_t registers = 0;
  int64_t shared_bytes = 0;
};

// The least that a task must compute and move.
struct Work {
  double flops = 0;  // of its matrix products
  double bytes = 0;
  std::string precision;
};

// Profilers and compilers spell one kernel's name in different ways.
enum class Origin : uint8_t { kNcuMetrics, kNcuSource, kCompiler, kTimeline };

class Profile {
 public:
  // Adds the kernel if it is new. The reference lasts until the next is added.
  Kernel& kernel_named(std::string_view name, Origin origin);

  // Call once, when all sources are read: picks each kernel's longest launch, and adds up times.
  void finish();

  std::vector<Kernel> kernels;
  std::vector<Event> events;  // by start, once finished
  Device device;
  std::optional<Work> work;

 private:
  void add_timeline();

  struct Namesake {
    size_t kernel = 0;
    Origin origin = Origin::kCompiler;
  };
  std::unordered_map<std::string, size_t> by_name_;
  std::unordered_map<std::string, std::vector<Namesake>> by_outline_;
};

using Cells = std::vector<std::string_view>;  // of one line of CSV

// Each returns whether it was given anything of its kind, and throws std::invalid_argument if
// that is damaged.
bool read_ncu_csv(const std::vector<Cells>& rows, Profile& profile);  // raw, details or source
bool read_sass(std::string_view text, Profile& profile);              // of nvdisasm or cuobjdump
bool read_ptxas_log(std::string_view text, Profile& profile);

}  // namespace treefold::tune
