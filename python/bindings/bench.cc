// What `trine bench` times: each kernel on random data of a model's size, and the device's probes.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <numeric>
#include <random>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "core/floats.h"
#include "runtime/devices.h"
#include "trine/attention.h"
#include "trine/expr.h"
#include "trine/ternary.h"

namespace trine::python {
namespace {

// Far more than caches hold. Kernels that wait on memory take turns among this much data.
constexpr int64_t kColdBytes = int64_t{256} * kProbeBlockBytes;

constexpr int64_t kHeads = 32;
constexpr int64_t kKvHeads = 8;
constexpr int64_t kDim = 128;
constexpr int64_t kPageSize = 16;

// The tensors of a workload: f32 on the CPU and bf16 on the GPU.
class Data {
 public:
  explicit Data(const Context& on) : context(on) {
    std::normal_distribution<float> normal;
    visit_float(dtype(), [&]<class T>(T) {
      noise_.resize(kNoiseElements * sizeof(T));
      std::generate_n(reinterpret_cast<T*>(noise_.data()), kNoiseElements,
                      [&] { return T(normal(random_)); });
    });
  }

  DType dtype() const { return context.device().is_cuda() ? DType::kBF16 : DType::kF32; }
  int64_t by_device(int64_t cpu, int64_t gpu) const {
    return context.device().is_cuda() ? gpu : cpu;
  }

  Tensor floats(const Dims& shape) {
    const Array& array = allocate(dtype(), shape);
    const Scratch to = array.bytes();
    for (size_t at = 0; at < to.size(); at += noise_.size()) {
      const auto count = static_cast<int64_t>(std::min(noise_.size(), to.size() - at));
      upload(context, noise_.data(), Tensor(&to[at], DType::kU8, {count}, context.device()));
    }
    return array.view;
  }
  template <class T>
  Tensor filled(DType type, const Dims& shape, const std::vector<T>& values) {
    const Tensor tensor = allocate(type, shape).view;
    upload(context, values.data(), tensor);
    return tensor;
  }
  Tensor f32(const Dims& shape) {
    return filled(DType::kF32, shape, std::vector(Tensor(nullptr, dtype(), shape).elements(), 1.F));
  }
  std::vector<int32_t> shuffled(int64_t count) {
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }
  TernaryWeight weight(int64_t rows, int64_t columns) {
    if (std::ssize(codes_) != rows * columns / 4) {
      codes_.resize(rows * columns / 4);
      std::ranges::generate(codes_, [&] { return static_cast<uint8_t>(random_()); });
    }
    const Tensor packed(codes_.data(), DType::kU8, {rows, columns / 4});
    bytes += packed.elements();
    return TernaryWeight::from_packed(context, packed, PackedFormat::kRow2, 0.02F);
  }
  // Calls run one after another, so they share it, and it is no part of their traffic.
  Scratch scratch(size_t size) {
    if (!scratch_.owner) {
      scratch_ = Array::allocate(context, DType::kU8, {static_cast<int64_t>(size) + 1});
    }
    return scratch_.bytes();
  }

  const Context& context;
  int64_t bytes = 0;  // Of all the tensors so far. A call reads or writes each of its own once.

 private:
  static constexpr size_t kNoiseElements = 1 << 19;

  const Array& allocate(DType type, const Dims& shape) {
    const Array& array = arrays_.emplace_back(Array::allocate(context, type, shape));
    bytes += std::ssize(array.bytes());
    return array;
  }

  std::mt19937 random_{std::random_device()()};
  std::vector<std::byte> noise_;
  std::vector<uint8_t> codes_;
  std::vector<Array> arrays_;
  Array scratch_;
};

// One call of a kernel, on tensors of its own.
struct Case {
  std::string shape;
  std::function<void()> call;
  int64_t operations = 0;  // Those of matrix products only.
  bool rotates = true;     // Not if arithmetic takes far longer than memory could.
};

Case cache_write_case(Data& data) {
  const int64_t tokens = data.by_device(4096, 16384);
  const Dims rows{tokens, kKvHeads, kDim}, cache{tokens / kPageSize, kPageSize, kKvHeads, kDim};
  std::vector<int32_t> places;
  for (const int32_t page : data.shuffled(tokens / kPageSize)) {
    for (int i = 0; i < kPageSize; ++i) places.push_back(page * int{kPageSize} + i);
  }
  const Tensor k = data.floats(rows), v = data.floats(rows);
  const Tensor k_cache = data.floats(cache), v_cache = data.floats(cache);
  const Tensor slots = data.filled(DType::kI32, {tokens}, places);
  return {concat(tokens, " x ", kKvHeads, " x ", kDim),
          [=, &data] { cache_write(data.context, k, v, k_cache, v_cache, slots); }};
}

Case decode_case(Data& data) {
  const int64_t seqs = data.by_device(8, 32), length = data.by_device(2048, 4096);
  const int64_t pages = seqs * length / kPageSize;
  const Dims rows{seqs, kHeads, kDim}, cache{pages, kPageSize, kKvHeads, kDim};
  const Tensor q = data.floats(rows), out = data.floats(rows);
  const Tensor k = data.floats(cache), v = data.floats(cache);
  const Tensor table = data.filled(DType::kI32, {seqs, pages / seqs}, data.shuffled(pages));
  const Tensor lengths = data.filled(DType::kI64, {seqs}, std::vector(seqs, length));
  const Scratch scratch = data.scratch(paged_attention_scratch(data.context, q));
  return {concat(seqs, " x ", length, ", heads ", kHeads, "/", kKvHeads),
          [=, &data] { paged_attention(data.context, q, k, v, table, lengths, out, scratch); },
          4 * q.elements() * length};
}

Case causal_case(Data& data) {
  const int64_t batch = data.by_device(1, 4), length = data.by_device(1024, 4096);
  const Dims queries{batch, length, kHeads, kDim}, keys{batch, length, kKvHeads, kDim};
  const Tensor q = data.floats(queries), out = data.floats(queries);
  const Tensor k = data.floats(keys), v = data.floats(keys);
  const AttentionOptions options{.causal = true};
  const Scratch scratch = data.scratch(attention_scratch(data.context, q, options));
  return {concat(batch, " x ", length, ", heads ", kHeads, "/", kKvHeads),
          [=, &data] { attention(data.context, q, k, v, out, scratch, options); },
          2 * q.elements() * (length + 1), false};
}

Case merge_case(Data& data) {
  const int64_t tokens = data.by_device(1024, 8192);
  const Dims rows{tokens, kHeads, kDim}, heads{tokens, kHeads};
  const std::vector outs{data.floats(rows), data.floats(rows)};
  const std::vector lses{data.f32(heads), data.f32(heads)};
  const Tensor out = data.floats(rows), lse = data.f32(heads);
  return {concat("2 x ", tokens, " x ", kHeads, " x ", kDim),
          [=, &data] { merge_attention(data.context, outs, lses, out, lse); }};
}

// The gate and up projections of BitNet 2B-4T.
template <Activations kActivations, bool kOneToken>
Case ternary_case(Data& data) {
  const int64_t tokens = kOneToken ? 1 : data.by_device(256, 4096), rows = 13824, columns = 2560;
  const TernaryWeight weight = data.weight(rows, columns);
  const Tensor x = data.floats({tokens, columns}), out = data.floats({tokens, rows});
  const TernaryLinearOptions options{.activations = kActivations};
  const Scratch scratch = data.scratch(ternary_linear_scratch(data.context, x, weight, options));
  return {concat(tokens, " x ", rows, " x ", columns),
          [=, &data] { ternary_linear(data.context, x, weight, out, scratch, options); },
          2 * tokens * rows * columns, kOneToken};
}

Case tanh_l1_case(Data& data) {
  const Dims shape{data.by_device(1024, 8192), 4096};
  const Tensor x = data.floats(shape), target = data.floats(shape);
  const TanhL1Outputs out{data.floats(shape), data.floats(shape), data.f32({})};
  const Scratch scratch = data.scratch(tanh_l1_scratch(data.context, x, target));
  return {concat(shape[0], " x ", shape[1]),
          [=, &data] { tanh_l1(data.context, x, target, out, scratch); }};
}

Case rms_norm_case(Data& data) {
  const Expr row = Expr::argument(0);
  const Fused norm("rms_norm", 1, {row * rsqrt((row * row).mean({{-1}, true}) + 1e-6F)});
  const Dims shape{data.by_device(2048, 16384), 4096};
  const Tensor x = data.floats(shape), out = data.floats(shape);
  const Scratch scratch = data.scratch(norm.scratch(data.context, {x}));
  return {concat(shape[0], " x ", shape[1]),
          [=, &data] { norm(data.context, {x}, {out}, scratch); }};
}

// A kernel or a probe, ready to be timed.
class Workload {
 public:
  Workload(const std::string& name, int device) : data_(context_for(device_at(device))) {
    const std::map<std::string, ProbeKind> probes{{"read", ProbeKind::kRead},
                                                  {"copy", ProbeKind::kCopy},
                                                  {"float", ProbeKind::kFloat},
                                                  {"int8", ProbeKind::kInt8}};
    const std::map<std::string, Case (*)(Data&)> kernels{
        {"cache write", cache_write_case},
        {"paged decode", decode_case},
        {"causal attention", causal_case},
        {"merge attention", merge_case},
        {"ternary float, one token", ternary_case<Activations::kFloat, true>},
        {"ternary float, many", ternary_case<Activations::kFloat, false>},
        {"ternary int8, one token", ternary_case<Activations::kInt8, true>},
        {"ternary int8, many", ternary_case<Activations::kInt8, false>},
        {"fused tanh_l1", tanh_l1_case},
        {"fused RMSNorm", rms_norm_case}};
    probes.contains(name) ? prepare(probes.at(name)) : prepare(kernels.at(name));
  }

  // Of one call, in the mean over `passes` through all the copies of the data.
  double seconds(int passes) const {
    synchronize(data_.context);
    const auto start = std::chrono::steady_clock::now();
    for (int pass = 0; pass < passes; ++pass) pass_();
    synchronize(data_.context);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return taken.count() / passes / calls;
  }

  std::string shape;
  int calls = 1;  // In a pass.
  // Of one call.
  double bytes = 0;
  double operations = 0;

 private:
  void prepare(ProbeKind kind) {
    const bool moves = kind == ProbeKind::kRead || kind == ProbeKind::kCopy;
    const int64_t size = moves ? kColdBytes : kProbeBlockBytes;
    auto* memory = static_cast<std::byte*>(data_.floats({size / size_of(data_.dtype())}).data());
    const Device device = data_.context.device();
    const Probe probe = device.is_cuda()
                            ? cuda::make_probe(device.index, kind, Scratch(memory, size))
                            : cpu::make_probe(kind, Scratch(memory, size));
    (moves ? bytes : operations) = probe.work;
    pass_ = probe.run;
  }

  void prepare(Case (*make)(Data&)) {
    std::vector cases{make(data_)};
    shape = cases.front().shape;
    bytes = static_cast<double>(data_.bytes);
    operations = static_cast<double>(cases.front().operations);
    while (cases.front().rotates && data_.bytes < kColdBytes) cases.push_back(make(data_));
    calls = static_cast<int>(cases.size());
    const auto pass = [cases] {
      for (const Case& one : cases) one.call();
    };
    if (data_.context.device().is_cuda()) pass();  // Kernels load and compile outside the graph.
    pass_ = record(data_.context, pass);
    cases_ = std::move(cases);
  }

  Data data_;
  std::vector<Case> cases_;  // They own the weights that a graph reads.
  std::function<void()> pass_;
};

}  // namespace

void bind_bench(nb::module_& module) {
  nb::class_<Workload>(module, "Workload")
      .def(nb::init<const std::string&, int>())
      .def("seconds", &Workload::seconds)
      .def_ro("shape", &Workload::shape)
      .def_ro("calls", &Workload::calls)
      .def_ro("bytes", &Workload::bytes)
      .def_ro("operations", &Workload::operations);
}

}  // namespace trine::python
