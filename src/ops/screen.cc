#include "ops/screen.h"

#include <algorithm>
#include <vector>

#include "core/overlap.h"
#include "ops/packing.h"
#include "quant/screen_codes.h"
#include "runtime/backend.h"

namespace trine {
namespace {

const LinearOptions kInt8{.activations = Activations::kInt8};

template <class T>
Array upload_structs(const Context& context, const std::vector<T>& values) {
  Array array = Array::allocate(context, DType::kU8, {std::ssize(values), sizeof(T)});
  upload(context, values.data(), array.view);
  return array;
}

// Scratch starts with a ScreenInput for each row, and then the rows' codes.
size_t input_bytes(int64_t rows, int64_t width) {
  return round_up(rows * (sizeof(ScreenInput) + width * sizeof(float)), kScratchAlignment);
}

// Whether the kernels take a matrix of this shape and alignment.
bool suits(const Tensor& matrix) {
  // Up to this width the sums of the codes' products are exact in 32 bits.
  constexpr int64_t kMostColumns = 1 << 16;
  return matrix.elements() > 0 && matrix.size(1) % kScreenColumnMultiple == 0 &&
         matrix.size(1) <= kMostColumns && is_dense(matrix) &&
         (!matrix.device().is_cuda() || is_aligned(rows_of(matrix), 16));
}

}  // namespace

bool Screen::pays(const Tensor& exact) {
  // In a small vocabulary the leaders and candidates are much of the head, and narrow rows are
  // padded. The GPU must also save more than the time of three more kernels.
  constexpr int64_t kLeastVocab = 16384;
  constexpr int64_t kLeastGpuBytes = 96 << 20;
  return suits(exact) && exact.size(0) >= kLeastVocab && exact.size(1) >= kPackedColumnMultiple &&
         (!exact.device().is_cuda() || exact.elements() * size_of(exact.dtype()) >= kLeastGpuBytes);
}

Screen::Screen(const Context& context, const Tensor& exact, const Tensor& source,
               const Release& release)
    : exact_(exact) {
  OpCheck check("screen", context.device());
  check.floats("head", exact);
  check.rank("head", exact, 2, "[vocab, width]");
  check.shape("source", source, exact.shape(), "[vocab, width]");
  if (!suits(exact) || !is_dense(source) || source.device().is_cuda()) {
    check.fail(
        "the head must be dense and aligned, with a source on the CPU and a width that is a "
        "multiple of ",
        kScreenColumnMultiple, "; got shape ", exact.shape());
  }
  ScreenCodes codes(source, exact.dtype(), release);
  codes_ = pack_weight(context, codes.matrix());
  rows_ = upload_structs(context, codes.rows());
  columns_ = upload_structs(context, codes.columns());
  centre_length_ = codes.centre_length();
}

size_t Screen::bytes() const {
  return codes_.nbytes() + rows_.bytes().size() + columns_.bytes().size();
}

size_t Screen::kernel_bytes(const Context& context, int64_t rows) const {
  const Tensor codes(nullptr, DType::kF32, {rows, exact_.size(1)}, context.device());
  return std::max(packed_linear_scratch("screen", context, codes, codes_, kInt8),
                  Backend::of(context).decoder().rescore_scratch(rows_of(codes)));
}

size_t Screen::scratch_bytes(const Context& context, int64_t rows) const {
  return with_alignment_slack(input_bytes(rows, exact_.size(1)) + kernel_bytes(context, rows));
}

void Screen::logits(const Launcher& to, const Tensor& x, std::span<const SampleRow> draws,
                    const Tensor& logits, Scratch scratch) const {
  run(to, x, draws, logits, scratch, /*screened=*/true);
}

void Screen::settle(const Launcher& to, const Tensor& x, std::span<const SampleRow> draws,
                    const Tensor& logits, Scratch scratch) const {
  run(to, x, draws, logits, scratch, /*screened=*/false);
}

void Screen::run(const Launcher& to, const Tensor& x, std::span<const SampleRow> draws,
                 const Tensor& logits, Scratch scratch, bool screened) const {
  const int64_t count = std::ssize(draws);
  const int64_t width = exact_.size(1);
  OpCheck check("screen", to.device());
  to.device().is_cuda() ? check.typed("x", x, exact_.dtype()) : check.floats("x", x);
  check.shape("x", x, {count, width}, "[count, width]");
  check.shape("logits", logits, {count, exact_.size(0)}, "[count, vocab]");
  check.typed_output("logits", logits, DType::kF32);
  if (count == 0) return;
  if (!suits(x) || !is_dense(logits)) check.fail("x and logits must be dense, and x aligned");

  const size_t for_inputs = input_bytes(count, width);
  const size_t for_kernels = kernel_bytes(to.context(), count);
  std::byte* start = check.scratch(scratch, for_inputs + for_kernels);
  auto* inputs = reinterpret_cast<ScreenInput*>(start);
  auto* codes = reinterpret_cast<float*>(inputs + count);
  to.launch({ScreenInputParams{rows_of(x), static_cast<const ScreenColumn*>(columns_.view.data()),
                               codes, inputs}});
  if (screened) {
    // The largest code is the largest int8, so quantising the codes again leaves them as they are.
    packed_linear("screen", to, {codes, DType::kF32, x.shape(), to.device()}, codes_, logits,
                  {start + for_inputs, for_kernels}, kInt8);
  }
  to.launch({RescoreParams{rows_of(x), rows_of(exact_), rows_of(logits),
                           static_cast<const ScreenRow*>(rows_.view.data()), inputs, draws.data(),
                           centre_length_, screened},
             start + for_inputs});
}

}  // namespace trine
