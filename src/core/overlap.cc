// Two strided views share a byte exactly when the bounded Diophantine equation sum(stride_i * x_i)
// = target has a solution with every x_i in [0, last_i]. A depth-first search from the largest
// stride down solves it, and prunes targets that the remaining terms cannot reach or whose GCD does
// not divide them. For any layout made by slicing and permuting, it visits only a handful of nodes.
#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/arithmetic.h"

namespace trine {
namespace {

class BoundedSum {
 public:
  // Adds the term stride * x with x in [0, last].
  void add(int64_t stride, int64_t last) {
    if (stride == 0 || last == 0) return;
    for (int i = 0; i < count_; ++i) {
      if (terms_[i].stride == stride) {
        terms_[i].last += last;
        return;
      }
    }
    terms_[count_++] = {.stride = stride, .last = last};
  }

  bool reaches(int64_t target) {
    std::ranges::sort(terms_, std::greater{}, &Term::stride);
    for (int i = count_ - 1; i >= 0; --i) {
      terms_[i].reach = terms_[i + 1].reach + terms_[i].stride * terms_[i].last;
      terms_[i].divisor = std::gcd(terms_[i + 1].divisor, terms_[i].stride);
    }
    return search(0, target);
  }

 private:
  struct Term {
    int64_t stride = 0;
    int64_t last = 0;
    int64_t reach = 0;    // The largest sum of this term and the later ones.
    int64_t divisor = 0;  // The GCD of their strides, which divides every such sum.
  };

  bool search(int level, int64_t target) {
    if (target == 0) return true;
    const Term& term = terms_[level];
    if (target < 0 || target > term.reach || target % term.divisor != 0) return false;
    const int64_t excess = std::max<int64_t>(target - terms_[level + 1].reach, 0);
    const int64_t last = std::min(term.last, target / term.stride);
    for (int64_t x = ceil_div(excess, term.stride); x <= last; ++x) {
      if (--budget_ < 0 || search(level + 1, target - x * term.stride)) return true;
    }
    return false;
  }

  // There is room for the axes of two views, one term for the bytes within an element, and a zero
  // term as a sentinel.
  std::array<Term, 2 * kMaxRank + 2> terms_{};
  int count_ = 0;
  int64_t budget_ = 1 << 24;
};

// Whether each axis's stride exceeds the extent of all the axes with smaller strides. Such a view
// cannot overlap itself, so the usual layouts need no search.
bool axes_nest(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t stride = std::abs(tensor.stride(axis));
    int64_t inner = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      const int64_t other_stride = std::abs(tensor.stride(other));
      if (other != axis && other_stride <= stride) inner += other_stride * (tensor.size(other) - 1);
    }
    if (tensor.size(axis) > 1 && stride <= inner) return false;
  }
  return true;
}

}  // namespace

ByteRange byte_range(const Tensor& tensor) {
  const int64_t item = size_of(tensor.dtype());
  ByteRange range{.begin = 0, .end = item};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) == 0) return {};
    const int64_t span = tensor.stride(axis) * (tensor.size(axis) - 1) * item;
    (span < 0 ? range.begin : range.end) += span;
  }
  return range;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const int64_t distance =
      reinterpret_cast<intptr_t>(b.data()) - reinterpret_cast<intptr_t>(a.data());
  const ByteRange in_a = byte_range(a);
  const ByteRange in_b = byte_range(b);
  if (in_a.end == 0 || in_b.end == 0) return false;
  if (in_a.end <= distance + in_b.begin || distance + in_b.end <= in_a.begin) return false;

  // Offsets count up from the first byte of a and down from the last byte of b, so that every
  // coefficient is positive.
  BoundedSum sum;
  for (const Tensor* view : {&a, &b}) {
    const int64_t item = size_of(view->dtype());
    sum.add(1, item - 1);
    for (int axis = 0; axis < view->rank(); ++axis) {
      sum.add(std::abs(view->stride(axis)) * item, view->size(axis) - 1);
    }
  }
  return sum.reaches(distance + in_b.end - 1 - in_a.begin);
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.data() != b.data() || a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

bool is_dense(const Tensor& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) != stride) return false;
    stride *= tensor.size(axis);
  }
  return true;
}

bool overlaps_itself(const Tensor& tensor) {
  if (axes_nest(tensor) || tensor.elements() == 0) return false;
  // If two indices alias, they first differ at some axis. Shifting both keeps them aliased, so it
  // is enough to test pairs that are 0 on the earlier axes, and of which one is 0 on that axis.
  Tensor rest = tensor;
  while (rest.rank() > 0) {
    if (overlap(rest.slice(0, 0, 1), rest.slice(0, 1, rest.size(0)))) return true;
    rest = rest.select(0, 0);
  }
  return false;
}

}  // namespace trine
