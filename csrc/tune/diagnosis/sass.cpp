// Reads the listings of nvdisasm and of cuobjdump -sass.
#include <unordered_map>
#include <utility>

#include "tune/diagnosis/profile.h"
#include "tune/diagnosis/text.h"

namespace treefold::tune {
namespace {

class SassReader {
 public:
  explicit SassReader(Profile& profile) : profile_(profile) {}

  bool read(std::string_view text) {
    while (!text.empty()) read_line(take_until(text, '\n'));
    end_function();
    return found_;
  }

 private:
  void read_line(std::string_view line) {
    if (line.starts_with("/*")) {
      read_instruction(line);
    } else if (line.starts_with("//## File")) {
      read_source_line(line);
    } else if (line.substr(0, line.find_first_of(" \t")) == ".section") {  // not .sectionflags
      start_function(between(line, ".text.", ","));
    } else if (line.starts_with("Function :")) {
      start_function(trimmed(between(line, ":", "\n")));
    } else if (line.starts_with(".L") && line.ends_with(':')) {
      labels_[line.substr(0, line.size() - 1)] = code_.size();
    } else if (line.starts_with(".target") || line.starts_with("code for sm_")) {
      end_function();
      architecture_ = leading_number(between(line, "sm_", " "));
    } else if (line.starts_with(".headerflags") && contains(line, "(EF_CUDA_SM") &&
               architecture_ <= 0) {
      architecture_ = leading_number(between(line, "(EF_CUDA_SM", ")"));
    }
  }

  void read_instruction(std::string_view line) {
    const long address = leading_number(between(line, "/*", "*/"), 16);
    const std::string_view text = trimmed(between(line, "*/", "/*"));
    if (name_.empty() || address < 0 || !contains(text, ";")) return;
    code_.push_back(parse_instruction(address, text));
    code_.back().source = source_;
    in_chain_ = false;
  }

  // Inlined code has a chain of lines, innermost first. The first of the user's own is kept.
  void read_source_line(std::string_view line) {
    if (!in_chain_ || is_library_header(source_.file)) {
      source_ = {std::string(between(line, "\"", "\"")),
                 static_cast<int32_t>(std::max(0L, leading_number(between(line, ", line ", " "))))};
    }
    in_chain_ = true;
  }

  void start_function(std::string_view name) {
    end_function();
    name_ = name;
  }

  void end_function() {
    for (Instruction& at : code_) {
      const auto label = labels_.find(between(at.operands, "`(", ")"));
      if (at.opcode.starts_with("BRA") && label != labels_.end() && label->second < code_.size()) {
        at.target = code_[label->second].address;
      }
    }
    if (!code_.empty()) {
      found_ = true;
      // A fat binary has each kernel for several architectures.
      Kernel& kernel = profile_.kernel_named(name_, Origin::kCompiler);
      if (kernel.code.empty() || architecture_ > kernel.architecture)
        kernel.code = std::move(code_);
      kernel.architecture = std::max(kernel.architecture, static_cast<int32_t>(architecture_));
    }
    code_ = {};
    labels_.clear();
    name_ = {};
    source_ = {};
  }

  Profile& profile_;
  bool found_ = false;
  long architecture_ = 0;
  std::string_view name_;
  Code code_;
  std::unordered_map<std::string_view, size_t> labels_;
  SourceLine source_;
  bool in_chain_ = false;
};

}  // namespace

bool read_sass(std::string_view text, Profile& profile) { return SassReader(profile).read(text); }

}  // namespace treefold::tune
