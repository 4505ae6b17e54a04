#include "tune/diagnosis/profile.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tune/diagnosis/names.h"

namespace treefold::tune {
namespace {

double round_up(double value, double step) { return std::ceil(value / step) * step; }

// That a multiprocessor holds, as in the toolkit's cuda_occupancy.h.
double most_blocks(int64_t architecture) {
  if (architecture == 75 || (architecture > 80 && architecture < 89)) return 16;
  return architecture == 89 || architecture == 101 || architecture == 110 || architecture / 10 == 12
             ? 24
             : 32;
}

// The metrics of a launch that need no counters, by the rules of CUDA's occupancy calculator.
Metrics launch_metrics(const Event& launch, const Device& device) {
  if (launch.blocks <= 0 || launch.block_threads <= 0 || device.shared_bytes <= 0) return {};
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const double warps = std::ceil(real(launch.block_threads) / 32);
  const double warp_registers = 32 * round_up(std::max(real(launch.registers), 1.0), 8);
  const double by_warps = std::floor(real(device.threads) / 32 / warps);
  const double by_registers =
      std::floor(4 * std::floor(real(device.registers) / 4 / warp_registers) / warps);
  const double by_shared =
      std::floor(real(device.shared_bytes) / round_up(real(launch.shared_bytes) + 1024, 128));
  const double by_number = most_blocks(device.architecture);
  const double resident = std::max(1.0, std::min({by_warps, by_registers, by_shared, by_number}));
  return {{"launch__grid_size", real(launch.blocks)},
          {"launch__block_size", real(launch.block_threads)},
          {"launch__sm_count", real(device.multiprocessors)},
          {"launch__registers_per_thread", real(launch.registers)},
          {"launch__shared_mem_per_block_dynamic", real(launch.shared_bytes)},
          {"launch__occupancy_limit_warps", by_warps},
          {"launch__occupancy_limit_registers", by_registers},
          {"launch__occupancy_limit_shared_mem", by_shared},
          {"launch__occupancy_limit_blocks", by_number},
          {"sm__maximum_warps_per_active_cycle_pct",
           100 * resident * warps * 32 / std::max(real(device.threads), 1.0)},
          {std::string(kDuration), launch.seconds}};
}

double executed(const Code& code) {
  double sum = 0;
  for (const Instruction& at : code) sum += at.executed;
  return sum;
}

// Of an unrolled call into a header, such as atomicAdd, ncu gives the caller's line only once.
void attach_counted_lines(Kernel& kernel) {
  std::unordered_map<std::string_view, SourceLine> callers;  // the latest, by opcode
  for (Instruction& at : kernel.code) {
    const auto line = kernel.counted_lines.find(at.address);
    if (line == kernel.counted_lines.end()) continue;
    if (!is_library_header(line->second.file)) callers[at.opcode] = line->second;
    at.source = callers.contains(at.opcode) ? callers[at.opcode] : line->second;
  }
}

void pick_longest_launch(Kernel& kernel) {
  for (auto& [id, metrics] : kernel.counted_launches) {
    const double seconds = metric(metrics, kDuration);
    if (seconds > metric(kernel.metrics, kDuration, -1)) kernel.metrics = std::move(metrics);
    kernel.seconds += seconds;
    ++kernel.launches;
  }
  if (kernel.counted_codes.empty()) return;
  // The source page does not say which launch it shows, but its total does.
  const double total = metric(kernel.metrics, "inst_executed");
  Code& code = *std::ranges::min_element(kernel.counted_codes, {}, [&](const Code& each) {
    return total > 0 ? std::abs(executed(each) - total) : -executed(each);
  });
  kernel.counted = executed(code) > 0;
  if (!kernel.counted && !kernel.code.empty()) return;
  kernel.code = std::move(code);
  attach_counted_lines(kernel);
}

}  // namespace

double metric(const Metrics& metrics, std::string_view name, double otherwise) {
  const auto found = metrics.find(name);
  return found == metrics.end() ? otherwise : found->second;
}

Kernel& Profile::kernel_named(std::string_view name, Origin origin) {
  const auto [known, is_new] = by_name_.try_emplace(demangled(name), kernels.size());
  if (is_new) {
    // Within one origin, another spelling means another kernel.
    std::vector<Namesake>& namesakes = by_outline_[outline(known->first)];
    if (!namesakes.empty() && std::ranges::all_of(namesakes, [&](const Namesake& other) {
          return other.origin != origin && other.kernel == namesakes[0].kernel;
        })) {
      known->second = namesakes[0].kernel;
    } else {
      kernels.emplace_back().name = known->first;
      kernels.back().symbol = name;
    }
    namesakes.push_back({known->second, origin});
  }
  return kernels[known->second];
}

// A timeline has every launch, at its real speed, so its times replace ncu's.
void Profile::add_timeline() {
  std::ranges::stable_sort(events, {}, &Event::start);
  std::map<size_t, const Event*> longest;
  for (Event& event : events) {
    if (event.kind != Event::Kind::kKernel) continue;
    Kernel& kernel = kernel_named(event.name, Origin::kTimeline);
    event.name = kernel.name;
    const auto [known, is_first] = longest.try_emplace(&kernel - kernels.data(), &event);
    if (event.seconds > known->second->seconds) known->second = &event;
    kernel.seconds = event.seconds + (is_first ? 0 : kernel.seconds);
    kernel.launches = 1 + (is_first ? 0 : kernel.launches);
  }
  for (const auto& [kernel, launch] : longest) {
    kernels[kernel].metrics.merge(launch_metrics(*launch, device));
  }
}

void Profile::finish() {
  for (Kernel& kernel : kernels) pick_longest_launch(kernel);
  add_timeline();
  // A binary holds kernels that never ran.
  if (std::ranges::any_of(kernels, [](const Kernel& kernel) { return kernel.launches > 0; })) {
    std::erase_if(kernels, [](const Kernel& kernel) { return kernel.launches == 0; });
  }
  std::ranges::stable_sort(kernels, std::greater<>(), &Kernel::seconds);
  by_name_.clear();
  by_outline_.clear();
  for (Kernel& kernel : kernels) {
    kernel.counted_launches.clear();
    kernel.counted_codes.clear();
    if (kernel.architecture <= 0) kernel.architecture = static_cast<int32_t>(device.architecture);
    if (!kernel.counted) {
      guess_executions(kernel.code);
      follow_addresses(kernel.code);
    }
    follow_registers(kernel.code);
  }
}

}  // namespace treefold::tune
