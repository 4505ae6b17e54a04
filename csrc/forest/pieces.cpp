#include "forest/pieces.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace treefold {
namespace {

using Runs = std::span<const Run>;

int32_t length(const Run& run) { return run.end - run.begin; }
int32_t subtree_tokens(const Run& run) { return run.subtree_end - run.begin; }

// The run of every token.
std::vector<int32_t> token_runs(Runs runs) {
  std::vector<int32_t> result;
  for (int32_t run = 0; std::cmp_less(run, runs.size()); ++run) result.resize(runs[run].end, run);
  return result;
}

// A row's own tokens are the end of a leaf: those past the end of every other row.
void check_unshared(const Forest& forest, std::span<const int32_t> last_tokens, int32_t budget) {
  std::vector<int32_t> rows_ending(forest.tokens());
  for (const int32_t token : last_tokens) {
    if (token < kNone || token >= forest.tokens()) {
      throw std::invalid_argument("last_tokens: " + std::to_string(token) + " is not a token");
    }
    if (token != kNone) ++rows_ending[token];
  }
  for (const Run& run : forest.runs()) {
    if (run.subtree_end != run.end || rows_ending[run.end - 1] != 1) continue;
    int32_t begin = run.end - 1;
    while (begin > run.begin && rows_ending[begin - 1] == 0) --begin;
    if (run.end - begin <= budget) continue;
    const auto row = std::ranges::find(last_tokens, run.end - 1) - last_tokens.begin();
    throw std::invalid_argument("max_tokens: is " + std::to_string(budget) + ", but row " +
                                std::to_string(row) + " has " + std::to_string(run.end - begin) +
                                " tokens that it shares with no other row");
  }
}

// Moves the end of a part out of a stretch that must stay whole: back, unless that leaves nothing.
int32_t outside_of(std::span<const int32_t> whole, int32_t begin, int32_t end) {
  const auto next = std::ranges::upper_bound(whole, end);
  const bool is_inside = (next - whole.begin()) % 2 == 1;
  if (!is_inside) return end;
  return *(next - 1) > begin ? *(next - 1) : *next;
}

// The same tokens, with every run that exceeds the budget cut into parts as equal as `whole`
// allows.
Forest without_long_runs(const Forest& forest, int32_t budget, std::span<const int32_t> whole) {
  std::vector<RunShape> shapes;
  std::vector<int32_t> last_part;
  for (const Run& run : forest.runs()) {
    int32_t parent = run.parent == kNone ? kNone : last_part[run.parent];
    for (int32_t begin = run.begin; begin < run.end;) {
      const int32_t rest = run.end - begin;
      const int32_t parts = (rest - 1) / budget + 1;
      const int32_t end = std::min(outside_of(whole, begin, begin + rest / parts), run.end);
      shapes.push_back({parent, end - begin});
      begin = end;
      parent = static_cast<int32_t>(shapes.size()) - 1;
    }
    last_part.push_back(parent);
  }
  return Forest(shapes);
}

// The runs of a future piece.
struct Draft {
  int32_t anchor;  // the last run of its context, or kNone
  int32_t tokens = 0;
  std::vector<int32_t> runs;
};

// Gives every run a draft. A draft always comes after the one that holds its anchor.
class Drafts {
 public:
  Drafts(Runs runs, int32_t budget) : runs_(runs), budget_(budget), draft_of_(runs.size(), kNone) {
    hold_heavy_runs();
    fill_with_subtrees();
  }

  [[nodiscard]] std::span<const Draft> all() const { return drafts_; }
  [[nodiscard]] int32_t of(int32_t run) const { return run == kNone ? kNone : draft_of_[run]; }

 private:
  [[nodiscard]] bool heavy(const Run& run) const { return subtree_tokens(run) > budget_; }

  [[nodiscard]] bool has_room(int32_t draft, int32_t tokens) const {
    return draft != kNone && tokens <= budget_ - drafts_[draft].tokens;
  }

  // Whether `run` is `ancestor` or lies below it. Everything lies below kNone.
  [[nodiscard]] bool within(int32_t run, int32_t ancestor) const {
    return ancestor == kNone || (run >= ancestor && runs_[run].begin < runs_[ancestor].subtree_end);
  }

  int32_t start(int32_t anchor) {
    drafts_.push_back({anchor, 0, {}});
    return static_cast<int32_t>(drafts_.size()) - 1;
  }

  void add(int32_t run, int32_t draft) {
    draft_of_[run] = draft;
    drafts_[draft].runs.push_back(run);
    drafts_[draft].tokens += length(runs_[run]);
  }

  // A heavy run joins its parent, unless it is one of several long alternatives, of which only one
  // needs holding at a time. Short runs that find their parent full join each other.
  void hold_heavy_runs() {
    std::vector<int32_t> heavy_children(runs_.size() + 1);
    for (const Run& run : runs_) heavy_children[run.parent + 1] += heavy(run) ? 1 : 0;
    std::vector<int32_t> short_children(runs_.size() + 1, kNone);  // their latest draft
    for (int32_t index = 0; std::cmp_less(index, runs_.size()); ++index) {
      const Run& run = runs_[index];
      if (!heavy(run)) continue;
      const bool is_short = length(run) <= kShortRun;
      const bool is_alone = heavy_children[run.parent + 1] == 1;
      if ((is_short || is_alone) && has_room(of(run.parent), length(run))) {
        add(index, of(run.parent));
      } else if (is_short) {
        int32_t& siblings = short_children[run.parent + 1];
        if (!has_room(siblings, length(run))) siblings = start(run.parent);
        add(index, siblings);
      } else {
        add(index, start(run.parent));
      }
    }
  }

  // Neighbouring subtrees share a draft while they fit and hang from one path.
  void fill_with_subtrees() {
    int32_t draft = kNone;
    for (int32_t index = 0; std::cmp_less(index, runs_.size()); ++index) {
      const Run& run = runs_[index];
      if (heavy(run)) continue;
      if (run.parent == kNone || heavy(runs_[run.parent])) {
        const bool fits = has_room(draft, subtree_tokens(run));
        if (fits && within(run.parent, drafts_[draft].anchor)) {
          drafts_[draft].anchor = run.parent;
        } else if (!fits || !within(drafts_[draft].anchor, run.parent)) {
          draft = start(run.parent);
        }
      }
      add(index, draft);
    }
  }

  Runs runs_;
  int32_t budget_;
  std::vector<int32_t> draft_of_;
  std::vector<Draft> drafts_;
};

// Turns drafts into pieces, parents before their children.
class PieceLayout {
 public:
  PieceLayout(Runs runs, const Drafts& drafts)
      : runs_(runs), drafts_(drafts), places_(runs.size()) {}

  Piece piece(int32_t index) {
    const Draft& draft = drafts_.all()[index];
    const auto is_root = [&](int32_t run) { return drafts_.of(runs_[run].parent) != index; };
    const auto fork = [&](int32_t run) { return places_[run].fork; };
    for (const int32_t run : draft.runs) {
      places_[run].fork = is_root(run) ? runs_[run].position : fork(runs_[run].parent);
    }
    // Depth first, what leaves the context last comes first.
    std::vector<int32_t> order = draft.runs;
    std::ranges::stable_sort(order, std::greater{}, fork);

    Piece piece;
    piece.path = path_to(draft.anchor);
    for (auto run = order.rbegin(); run != order.rend(); ++run) {
      const auto last = static_cast<int32_t>(piece.shapes.size()) - 1;
      if (fork(*run) > piece.context) piece.shapes.push_back({last, fork(*run) - piece.context});
      piece.context = fork(*run);
      places_[*run].context_shape = static_cast<int32_t>(piece.shapes.size()) - 1;
    }
    for (const int32_t run : order) {
      Place& place = places_[run];
      place.shape = static_cast<int32_t>(piece.shapes.size());
      place.begin = static_cast<int32_t>(piece.tokens.size());
      const int32_t parent = is_root(run) ? place.context_shape : places_[runs_[run].parent].shape;
      piece.shapes.push_back({parent, length(runs_[run])});
      append_range(piece.tokens, runs_[run].begin, length(runs_[run]));
    }
    return piece;
  }

 private:
  // Of a run within its piece.
  struct Place {
    int32_t fork;           // how many tokens of the context it sees
    int32_t context_shape;  // that ends there, or kNone
    int32_t shape;
    int32_t begin;
  };

  static void append_range(std::vector<int32_t>& values, int32_t first, int32_t count) {
    values.resize(values.size() + count);
    std::iota(values.end() - count, values.end(), first);
  }

  // The tokens of the anchor's piece that lead to the anchor's end.
  [[nodiscard]] std::vector<int32_t> path_to(int32_t anchor) const {
    std::vector<int32_t> upwards;
    for (int32_t run = anchor; run != kNone && drafts_.of(run) == drafts_.of(anchor);
         run = runs_[run].parent) {
      upwards.push_back(run);
    }
    std::vector<int32_t> path;
    for (auto run = upwards.rbegin(); run != upwards.rend(); ++run) {
      append_range(path, places_[*run].begin, length(runs_[*run]));
    }
    return path;
  }

  Runs runs_;
  const Drafts& drafts_;
  std::vector<Place> places_;
};

struct Visit {
  int32_t draft;
  int32_t depth;
};

// Larger subtrees go first, so that the lists of different ranks merge with few fillers.
std::vector<Visit> depth_first(const Drafts& drafts) {
  const auto count = static_cast<int32_t>(drafts.all().size());
  std::vector<std::vector<int32_t>> children(count + 1);  // those of kNone are the roots
  std::vector<int32_t> sizes(count + 1, 1);
  for (int32_t draft = count - 1; draft >= 0; --draft) {
    const int32_t parent = drafts.of(drafts.all()[draft].anchor);
    children[parent + 1].push_back(draft);
    sizes[parent + 1] += sizes[draft + 1];
  }
  std::vector<Visit> visits;
  for (std::vector<Visit> stack{{kNone, -1}}; !stack.empty();) {
    const Visit visit = stack.back();
    stack.pop_back();
    if (visit.draft != kNone) visits.push_back(visit);
    std::vector<int32_t>& below = children[visit.draft + 1];
    std::ranges::stable_sort(below, {}, [&](int32_t draft) { return sizes[draft + 1]; });
    for (const int32_t draft : below) stack.push_back({draft, visit.depth + 1});
  }
  return visits;
}

}  // namespace

std::vector<Piece> cut_into_pieces(const Forest& forest, std::span<const int32_t> last_tokens,
                                   int32_t max_tokens, std::span<const int32_t> whole) {
  if (max_tokens < 1) throw std::invalid_argument("max_tokens: must be at least 1");
  if (whole.size() % 2 != 0 || !std::ranges::is_sorted(whole)) {
    throw std::invalid_argument("whole: must hold ascending pairs of a begin and an end");
  }
  check_unshared(forest, last_tokens, max_tokens);
  const Forest cut = without_long_runs(forest, max_tokens, whole);
  const Drafts drafts(cut.runs(), max_tokens);

  PieceLayout layout(cut.runs(), drafts);
  std::vector<Piece> pieces;
  std::vector<size_t> piece_of(drafts.all().size());
  for (const auto [draft, depth] : depth_first(drafts)) {
    piece_of[draft] = pieces.size();
    pieces.push_back(layout.piece(draft));
    pieces.back().depth = depth;
  }

  const std::vector<int32_t> run_of = token_runs(cut.runs());
  for (int32_t row = 0; std::cmp_less(row, last_tokens.size()); ++row) {
    const int32_t token = last_tokens[row];
    if (token != kNone) pieces[piece_of[drafts.of(run_of[token])]].rows.push_back(row);
  }
  return pieces;
}

std::vector<int32_t> merge_depths(std::span<const std::vector<int32_t>> ranks) {
  std::vector<std::span<const int32_t>> rests(ranks.begin(), ranks.end());
  std::vector<int32_t> merged;
  while (true) {
    int32_t deepest = kNone;
    for (const auto rest : rests) {
      if (!rest.empty()) deepest = std::max(deepest, rest.front());
    }
    if (deepest == kNone) return merged;
    merged.push_back(deepest);
    for (auto& rest : rests) {
      if (!rest.empty() && rest.front() == deepest) rest = rest.subspan(1);
    }
  }
}

}  // namespace treefold
