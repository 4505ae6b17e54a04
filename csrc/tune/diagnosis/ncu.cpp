// Reads the rows of ncu's CSV pages, from amid whatever else ncu and the program printed.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <unordered_map>

#include "tune/diagnosis/csv.h"
#include "tune/diagnosis/profile.h"
#include "tune/diagnosis/text.h"

namespace treefold::tune {
namespace {

// The details page has labels in place of names.
std::string_view raw_name(std::string_view label, std::string_view unit) {
  static const std::unordered_map<std::string_view, std::string_view> kNames = {
      {"Duration", kDuration},
      {"Elapsed Cycles", "gpc__cycles_elapsed.max"},
      {"SM Active Cycles", "sm__cycles_active.avg"},
      {"Compute (SM) Throughput", "sm__throughput.avg.pct_of_peak_sustained_elapsed"},
      {"Compute (SM) [%]", "sm__throughput.avg.pct_of_peak_sustained_elapsed"},
      {"Memory Throughput", "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"},
      {"Memory [%]", "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"},
      {"DRAM Throughput", "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"},
      {"L1/TEX Cache Throughput", "l1tex__throughput.avg.pct_of_peak_sustained_active"},
      {"L2 Cache Throughput", "lts__throughput.avg.pct_of_peak_sustained_elapsed"},
      {"One or More Eligible", "smsp__issue_active.avg.pct_of_peak_sustained_active"},
      {"Avg. Active Threads Per Warp", "smsp__thread_inst_executed_per_inst_executed.ratio"},
      {"Grid Size", "launch__grid_size"},
      {"Block Size", "launch__block_size"},
      {"# SMs", "launch__sm_count"},
      {"Waves Per SM", "launch__waves_per_multiprocessor"},
      {"Registers Per Thread", "launch__registers_per_thread"},
      {"Static Shared Memory Per Block", "launch__shared_mem_per_block_static"},
      {"Dynamic Shared Memory Per Block", "launch__shared_mem_per_block_dynamic"},
      {"Block Limit SM", "launch__occupancy_limit_blocks"},
      {"Block Limit Registers", "launch__occupancy_limit_registers"},
      {"Block Limit Shared Mem", "launch__occupancy_limit_shared_mem"},
      {"Block Limit Warps", "launch__occupancy_limit_warps"},
      {"Theoretical Occupancy", "sm__maximum_warps_per_active_cycle_pct"},
      {"Achieved Occupancy", "sm__warps_active.avg.pct_of_peak_sustained_active"},
  };
  if (label == "Memory Throughput" && unit != "%") return "dram__bytes.sum.per_second";
  const auto known = kNames.find(label);
  return known == kNames.end() ? label : known->second;
}

constexpr std::pair<std::string_view, double Instruction::*> kCounters[] = {
    {"Instructions Executed", &Instruction::executed},
    {"Thread Instructions Executed", &Instruction::threads},
    {"L2 Theoretical Sectors Global", &Instruction::sectors},
    {"L2 Theoretical Sectors Global Ideal", &Instruction::ideal_sectors},
    {"L1 Tag Requests Global", &Instruction::cache_lines},
    {"L1 Wavefronts Shared", &Instruction::wavefronts},
    {"L1 Wavefronts Shared Ideal", &Instruction::ideal_wavefronts},
    {"# Samples", &Instruction::samples},
};

Numbers learn_numbers(const std::vector<Cells>& rows) {
  Numbers numbers;
  for (const Cells& cells : rows) {
    if (cells.size() < 4) continue;  // the program's own output
    for (const std::string_view cell : cells) numbers.learn_from(cell);
  }
  return numbers;
}

class NcuReader {
 public:
  NcuReader(Profile& profile, Numbers numbers) : profile_(profile), numbers_(numbers) {}

  void read_row(Cells row, long line_number) {
    row_ = std::move(row);
    line_number_ = line_number;
    if (std::ranges::all_of(row_, &std::string_view::empty)) return;
    if (has_cell("ID") && (has_cell("Kernel Name") || has_cell("Function Name"))) {
      start_page(has_cell("Metric Value") ? Page::kDetails : Page::kRaw);
    } else if (has_cell("Address") && has_cell("Source")) {
      start_page(has_cell("Line No") ? Page::kLines : Page::kSass);
    } else if (row_.size() > 1 && (row_[0] == "Kernel Name" || row_[0] == "Function Name")) {
      function_ = row_[1];
    } else if (row_.size() > 1 && (row_[0] == "File Path" || row_[0] == "File Name")) {
      source_ = {std::string(row_[1]), 0};
    } else if (page_ == Page::kSass) {
      read_instruction();
    } else if (page_ == Page::kLines) {
      read_source_line();
    } else if (page_ == Page::kRaw && cell("ID").empty()) {
      units_ = row_;
    } else if (page_ != Page::kNone && is_launch()) {
      read_metrics();
    }
  }

  [[nodiscard]] bool found() const { return found_; }

 private:
  enum class Page : uint8_t { kNone, kRaw, kDetails, kSass, kLines };

  [[nodiscard]] bool has_cell(std::string_view text) const {
    return std::ranges::find(row_, text) != row_.end();
  }

  [[nodiscard]] std::string_view cell(std::string_view heading) const {
    const auto column = columns_.find(heading);
    return column != columns_.end() && column->second < row_.size() ? row_[column->second] : "";
  }

  [[nodiscard]] double number(std::string_view heading) const {
    return numbers_.parse(cell(heading)).value_or(0);
  }

  [[nodiscard]] std::string_view kernel_name() const {
    for (const std::string_view heading : {"Kernel Name", "Demangled Name", "Function Name"}) {
      if (!cell(heading).empty()) return cell(heading);
    }
    return {};
  }

  [[nodiscard]] bool is_launch() const {
    return numbers_.parse(cell("ID")) && !kernel_name().empty();
  }

  [[noreturn]] void reject(const std::string& fault) const {
    throw std::invalid_argument("line " + std::to_string(line_number_) + " " + fault);
  }

  void start_page(Page page) {
    page_ = page;
    headings_ = row_;
    units_.clear();
    columns_.clear();
    for (size_t column = 0; column < row_.size(); ++column) columns_[row_[column]] = column;
    if (page != Page::kSass && page != Page::kLines) return;
    kernel_ = &profile_.kernel_named(function_, Origin::kNcuSource);
    if (page == Page::kSass) kernel_->counted_codes.emplace_back();
  }

  void read_metrics() {
    Kernel& kernel = profile_.kernel_named(kernel_name(), Origin::kNcuMetrics);
    Metrics& metrics = kernel.counted_launches[std::llround(number("ID"))];
    std::string_view capability = cell("CC");
    if (const long major = leading_number(capability); major > 0 && major < 100) {
      capability.remove_prefix(std::min(capability.find_first_of(".,"), capability.size() - 1) + 1);
      kernel.architecture =
          static_cast<int32_t>(10 * major + std::clamp(leading_number(capability), 0L, 9L));
    }
    if (page_ == Page::kRaw) {
      read_raw_metrics(metrics);
    } else if (row_.size() < columns_.at("Metric Value")) {
      reject("is cut short");
    } else if (const auto value = numbers_.parse(cell("Metric Value"));
               value && !cell("Metric Name").empty()) {
      const std::string_view unit = cell("Metric Unit");
      metrics[std::string(raw_name(cell("Metric Name"), unit))] = *value * unit_scale(unit);
    }
    found_ |= !metrics.empty();
  }

  void read_raw_metrics(Metrics& metrics) const {
    if (row_.size() + 1 < headings_.size()) reject("is cut short");
    for (size_t column = 0; column < std::min(row_.size(), headings_.size()); ++column) {
      std::string_view heading = headings_[column];
      const auto value = contains(heading, "_") ? numbers_.parse(row_[column]) : std::nullopt;
      if (!value) continue;
      // The window's export has the unit in the heading.
      const std::string_view unit =
          column < units_.size() ? units_[column] : between(heading, "[", "]");
      const std::string_view name = take_until(heading, ' ');
      if (name == kDuration && unit.empty()) reject("has a duration, but no row of units is above");
      metrics[std::string(name)] = *value * unit_scale(unit);
    }
  }

  void read_instruction() {
    if (!cell("Address").starts_with("0x")) return;
    if (row_.size() + 1 < headings_.size()) reject("is cut short");
    found_ = true;
    Instruction at = parse_instruction(leading_number(cell("Address"), 16), cell("Source"));
    for (const auto& [heading, counter] : kCounters) at.*counter = number(heading);
    for (size_t stall = 0; stall < kStallNames.size(); ++stall) {
      at.stalls[stall] = number(kStallNames[stall].column);
    }
    kernel_->counted_codes.back().push_back(std::move(at));
  }

  // An inlined instruction is listed under several files. The user's own is kept.
  void read_source_line() {
    if (const long line = leading_number(cell("Line No")); line > 0) {
      source_.line = static_cast<int32_t>(line);
    } else if (cell("Address").starts_with("0x")) {
      found_ = true;
      SourceLine& known = kernel_->counted_lines[leading_number(cell("Address"), 16)];
      if (known.line == 0 || is_library_header(known.file)) known = source_;
    }
  }

  Profile& profile_;
  Numbers numbers_;
  bool found_ = false;
  Page page_ = Page::kNone;
  Cells row_;
  long line_number_ = 0;
  Cells headings_;
  Cells units_;
  std::unordered_map<std::string_view, size_t> columns_;
  std::string_view function_ = "kernel";
  Kernel* kernel_ = nullptr;  // of a source page
  SourceLine source_;
};

}  // namespace

bool read_ncu_csv(const std::vector<Cells>& rows, Profile& profile) {
  NcuReader reader(profile, learn_numbers(rows));
  long number = 0;
  for (const Cells& row : rows) reader.read_row(row, ++number);
  return reader.found();
}

}  // namespace treefold::tune
