#include "tune/diagnosis/csv.h"

#include <charconv>
#include <cmath>
#include <stdexcept>
#include <string>

#include "tune/diagnosis/text.h"

namespace treefold::tune {
namespace {

double simple_unit_scale(std::string_view unit) {
  const std::string_view base = unit.substr(std::min<size_t>(1, unit.size()));
  if (base != "s" && base != "second" && base != "byte" && base != "hz") return 1;
  constexpr std::string_view kPrefixes = "num KMGT";
  const size_t prefix = kPrefixes.find(unit[0]);
  return prefix == kNowhere ? 1 : std::pow(1000.0, static_cast<double>(prefix) - 3);
}

// In place of a decimal mark.
constexpr char kNoMark = 'n';
constexpr char kEither = 'e';
constexpr char kNotANumber = 'x';

char decimal_mark_of(std::string_view cell) {
  const size_t last = cell.find_last_of(".,");
  if (last == kNowhere) return kNoMark;
  const auto is_word = [](char c) { return c > '9' && c <= '~' && c != 'e' && c != 'E'; };
  if (std::ranges::any_of(cell, is_word) || !is_digit(cell.back())) return kNotANumber;
  const char mark = cell[last];
  const bool ends_in_three = cell.size() - last == 4;
  if (cell.find(mark) != last) {
    if (!ends_in_three || last < 4 || cell[last - 4] != mark)
      return kNotANumber;  // a host's address
    return mark == '.' ? ',' : '.';
  }
  return ends_in_three && last <= 3 && cell[0] != '0' ? kEither : mark;
}

}  // namespace

void Numbers::learn_from(std::string_view cell) {
  // A compute capability, such as 9.0, has a point in every locale.
  if (cell.size() <= 4 && cell.find('.') + 2 == cell.size()) return;
  const char mark = decimal_mark_of(cell);
  has_points_ |= mark == '.';
  has_commas_ |= mark == ',';
}

std::optional<double> Numbers::parse(std::string_view cell) const {
  cell = trimmed(cell.substr(0, cell.find_first_of("({%")));
  char decimal_mark = decimal_mark_of(cell);
  if (decimal_mark == kNotANumber) return std::nullopt;
  if (decimal_mark == kEither && has_points_ && has_commas_) {
    throw std::invalid_argument("it has both decimal points and decimal commas, so " +
                                std::string(cell) + " is ambiguous");
  }
  if (decimal_mark == kEither && (has_points_ || has_commas_))
    decimal_mark = has_points_ ? '.' : ',';
  std::string plain;
  for (const char c : cell) {
    // Any byte past ASCII here belongs to a narrow space or an apostrophe.
    const bool groups = c == '.' || c == ',' || c == ' ' || c == '\'' || (c & 0x80) != 0;
    if (c == decimal_mark && groups) {
      plain += '.';
    } else if (!groups && c != '+') {
      plain += c;
    }
  }
  double value = 0;
  const char* const end = plain.data() + plain.size();
  const auto [stop, error] = std::from_chars(plain.data(), end, value);
  if (error != std::errc() || stop != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

double unit_scale(std::string_view unit) {
  const std::string_view above = take_until(unit, '/');
  return simple_unit_scale(above) / simple_unit_scale(unit);
}

}  // namespace treefold::tune
