// Numbers and units, as ncu writes them in any locale and as spreadsheets save them again.
#pragma once

#include <optional>
#include <string_view>

namespace treefold::tune {

// A number such as "1,024" is read by the decimal mark that the file's other numbers show.
class Numbers {
 public:
  void learn_from(std::string_view cell);

  // Nothing for text such as "n/a". What follows the number, as in "12 (3)", is ignored. Throws
  // std::invalid_argument if the cell is ambiguous and the file uses both marks.
  [[nodiscard]] std::optional<double> parse(std::string_view cell) const;

 private:
  bool has_points_ = false;
  bool has_commas_ = false;
};

// The factor that brings a value to seconds, bytes or hertz.
double unit_scale(std::string_view unit);

}  // namespace treefold::tune
