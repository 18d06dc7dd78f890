// The C++ interface of version 0.1, given the scripted model's folder. Frozen: see README.md.

#include <trine/attention.h>
#include <trine/context.h>
#include <trine/error.h>
#include <trine/expr.h>
#include <trine/model.h>
#include <trine/tensor.h>
#include <trine/ternary.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <utility>
#include <vector>

#define CHECK(...) check(static_cast<bool>(__VA_ARGS__), __LINE__, #__VA_ARGS__)

namespace {

using namespace trine;
using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;

void check(bool holds, int line, const char* condition) {
  if (holds) return;
  std::printf("program.cc:%d: %s\n", line, condition);
  std::exit(1);
}

bool near(const Floats& actual, const std::vector<double>& expected) {
  bool all = actual.size() == expected.size();
  for (size_t i = 0; all && i < actual.size(); ++i) all = std::abs(actual[i] - expected[i]) < 1e-4;
  return all;
}

template <typename Call>
bool throws(Error::Kind kind, Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.kind() == kind && *error.what() != '\0';
  }
  return false;
}

Tensor f32(Floats& values, const Dims& shape) { return {values.data(), DType::kF32, shape}; }
Tensor i32(const Ids& values, const Dims& shape) { return {values.data(), DType::kI32, shape}; }

Scratch scratch(size_t bytes) {
  static std::vector<std::byte> memory;
  memory.resize(bytes);
  return memory;
}

void use_tensors() {
  CHECK(size_of(DType::kF32) + size_of(DType::kI32) + size_of(DType::kI64) == 16);
  CHECK(size_of(DType::kF16) + size_of(DType::kBF16) == 4);
  CHECK(size_of(DType::kI8) + size_of(DType::kU8) + size_of(DType::kF8E4M3) == 3);
  CHECK(Device::cuda(1) == Device{Device::Kind::kCuda, 1} && Device::cuda().is_cuda());
  CHECK(Device::cpu() == Device{.kind = Device::Kind::kCpu, .index = 0});

  const int64_t sizes[] = {2};
  Dims shape{std::span<const int64_t>(sizes)};
  shape.push_back(1);
  shape[1] = 3;
  CHECK(shape == Dims{2, 3} && shape.end() - shape.begin() == shape.size() && kMaxRank >= 8);

  const float data[6] = {};
  const Tensor all(data, DType::kF32, shape, {3, 1}, Device::cpu());
  const Tensor view = all.slice(1, 1, 3).permute({1, 0});
  CHECK(view.data() == data + 1 && view.read_only() && view.strides() == Dims{1, 3});
  CHECK(view.rank() == 2 && view.size(0) == 2 && view.stride(1) == 3 && view.elements() == 4);
  CHECK(all.select(0, 1).data() == data + 3 && Tensor().elements() == 0);
  CHECK(!Tensor(nullptr, DType::kF32, {1}, Device::cpu()).read_only());
  std::ostringstream text;
  text << all.dtype() << ' ' << all.device() << ' ' << all.shape();
  CHECK(text.str() == "f32 cpu [2, 3]");

  const Error error(Error::Kind::kMemory, "full");
  const std::runtime_error& base = error;
  CHECK(error.kind() != Error::Kind::kDevice && base.what() == std::string("full"));
}

// There is one head of one channel, so a result is a weighted mean of the values.
void use_attention(const Context& context) {
  Floats q = {1}, k = {0, 1, 2}, v = {4, 8, 16}, sink = {0}, out(1), lse(1);
  const Ids q_starts = {0, 1}, kv_starts = {0, 3}, slots = {2, 3, 0}, table = {1, 0}, length = {3};
  const Tensor query = f32(q, {1, 1, 1}), result = f32(out, {1, 1, 1});
  const Tensor keys = f32(k, {3, 1, 1}), values = f32(v, {3, 1, 1});
  const Tensor starts = i32(q_starts, {2}), ends = i32(kv_starts, {2});
  const Tensor sinks = f32(sink, {1}), sums = f32(lse, {1, 1});
  const double e = std::exp(1.0), plain = (4 + 8 * e + 16 * e * e) / (1 + e + e * e);
  const double a = std::exp(2 * std::tanh(0.25)), b = std::exp(2 * std::tanh(0.5));
  const auto has_every_option = [&] {
    const bool right = near(out, {(8 * a + 16 * b) / (a + b + 1)});
    return right && near(lse, {std::log(a + b + 1)});
  };

  const Tensor batch = f32(q, {1, 1, 1, 1});
  attention(context, batch, f32(k, {1, 3, 1, 1}), f32(v, {1, 3, 1, 1}), f32(out, {1, 1, 1, 1}),
            scratch(attention_scratch(context, batch)));
  CHECK(near(out, {plain}));
  const AttentionOptions unpaged[] = {{true, 0.5F, 2, 2.0F, sinks, true, sums, starts, ends},
                                      {.causal = true,
                                       .scale = 0.5F,
                                       .window = 2,
                                       .softcap = 2.0F,
                                       .sinks = sinks,
                                       .batch_invariant = true,
                                       .lse = sums,
                                       .q_starts = starts,
                                       .kv_starts = ends}};
  for (const AttentionOptions& options : unpaged) {
    out[0] = lse[0] = 0;
    attention(context, query, keys, values, result,
              scratch(attention_scratch(context, query, options)), options);
    CHECK(has_every_option());
  }

  Floats k_pages(4), v_pages(4), two = {2};
  Tensor k_cache = f32(k_pages, {2, 2, 1, 1}), v_cache = f32(v_pages, {2, 2, 1, 1});
  cache_write(context, keys, values, k_cache, v_cache, i32(slots, {3}));
  CHECK(near(v_pages, {16, 0, 4, 8}));
  paged_attention(context, query, k_cache, v_cache, i32(table, {1, 2}), i32(length, {1}), result,
                  scratch(paged_attention_scratch(context, query)));
  CHECK(near(out, {plain}));

  k_cache = Tensor(k_pages.data(), DType::kF8E4M3, {2, 2, 1, 1});
  v_cache = Tensor(v_pages.data(), DType::kF8E4M3, {2, 2, 1, 1});
  const CacheScale half = 0.5F, twice = f32(two, {});
  const CacheWriteOptions writes[] = {{half, twice}, {.k_scale = half, .v_scale = twice}};
  const PagedAttentionOptions paged[] = {
      {starts, true, 0.5F, 2, 2.0F, sinks, true, sums, half, twice},
      {.q_starts = starts,
       .causal = true,
       .scale = 0.5F,
       .window = 2,
       .softcap = 2.0F,
       .sinks = sinks,
       .batch_invariant = true,
       .lse = sums,
       .k_scale = half,
       .v_scale = twice}};
  for (int i : {0, 1}) {
    out[0] = lse[0] = 0;
    cache_write(context, keys, values, k_cache, v_cache, i32(slots, {3}), writes[i]);
    paged_attention(context, query, k_cache, v_cache, i32(table, {1, 2}), i32(length, {1}), result,
                    scratch(paged_attention_scratch(context, query, paged[i])), paged[i]);
    CHECK(has_every_option());
  }

  // Over one key, the result is its value and the log-sum-exp is its score.
  std::vector<Tensor> outs, lses;
  for (int i : {0, 1, 2}) {
    outs.push_back(values.slice(0, i, i + 1));
    lses.push_back(keys.select(0, i));
  }
  merge_attention(context, outs, lses, result, sums);
  CHECK(near(out, {plain}) && near(lse, {std::log(1 + e + e * e)}));
}

void use_ternary(const Context& context) {
  const std::vector<int8_t> trits = {1, -1, 0, 1, 0, 0, -1, -1, 1, 1, 1, 1, -1, 0, 0, 0};
  Floats x = {127, 2.25, 4, 8}, bias = {1, 2, 3, 4}, out(4), dense(trits.begin(), trits.end());
  const Tensor input = f32(x, {4}), output = f32(out, {4}), rows = f32(bias, {4});
  const Tensor matrix(trits.data(), DType::kI8, {4, 4});

  const TernaryWeight weight = TernaryWeight::from_trits(context, matrix, 2.0F).to(context);
  CHECK(weight.shape() == Dims{4, 4} && weight.scale_shape() == Dims{});
  CHECK(weight.nbytes() >= 4 && weight.device() == Device::cpu());
  ternary_linear(context, input, weight, output,
                 scratch(ternary_linear_scratch(context, input, weight)));
  CHECK(near(out, {265.5, -24, 282.5, -254}));
  const TernaryLinearOptions int8[] = {{rows, Activations::kInt8},
                                       {.bias = rows, .activations = Activations::kInt8}};
  for (const TernaryLinearOptions& options : int8) {
    ternary_linear(context, input, weight, output,
                   scratch(ternary_linear_scratch(context, input, weight, options)), options);
    CHECK(near(out, {267, -22, 285, -250}));
  }
  CHECK(TernaryLinearOptions().activations == Activations::kFloat);

  std::vector<TernaryWeight> same = {TernaryWeight::from_trits(context, matrix),
                                     TernaryWeight::from_dense(context, f32(dense, {4, 4})),
                                     TernaryWeight::quantize(context, f32(dense, {4, 4}))};
  for (PackedFormat format : {PackedFormat::kRow2, PackedFormat::kHf}) {
    uint8_t bytes[4];
    const Tensor packed(bytes, DType::kU8, weight.packed_shape(format));
    weight.to_packed(format, packed);
    CHECK(bytes[0] == (format == PackedFormat::kRow2 ? 0b01001001 : 0b00100110));
    same.push_back(TernaryWeight::from_packed(context, packed, format));
    same.push_back(TernaryWeight::from_packed(context, packed, format, TernaryScale(rows)));
  }
  for (const TernaryWeight& other : same) {
    std::vector<int8_t> read(16);
    other.trits(Tensor(read.data(), DType::kI8, {4, 4}));
    CHECK(read == trits);
  }
  same.back().scale(output);
  CHECK(out == bias);

  CHECK(throws(Error::Kind::kType, [&] { TernaryWeight::from_trits(context, f32(x, {2, 2})); }));
  CHECK(throws(Error::Kind::kValue, [&] { TernaryWeight::from_dense(context, f32(x, {2, 2})); }));
}

void use_fused(const Context& context) {
  Floats data = {1, 4}, out(2);
  const Tensor input = f32(data, {1, 2});
  const std::vector<FusedArgument> arguments = {input, 4.0F};
  const auto run = [&](const Expr& result) {
    const Fused function("formula", 2, {result});
    const Tensor like = function.results(arguments).at(0);
    Floats values(like.elements());
    function(context, arguments, {f32(values, like.shape())},
             scratch(function.scratch(context, arguments)));
    CHECK(!function.explain(context, arguments).empty());
    return values;
  };
  const Expr x = Expr::argument(0), y = Expr::argument(1);
  CHECK(near(run((-x + y) * x / 2.0F - 1.0F), {0.5, -1}));
  CHECK(near(run((x < y) + 2.0F * (x <= y) + 4.0F * (x != y)), {7, 2}));
  CHECK(near(run((y > x) + 2.0F * (x >= y) + 4.0F * (x == y)), {1, 6}));
  CHECK(near(run(abs(-x) + sqrt(x) + rsqrt(x) + pow(x, y)), {4, 262.5}));
  CHECK(near(run(exp(x) + log(x)), {std::exp(1), std::exp(4) + std::log(4)}));
  CHECK(near(run(tanh(x) + erf(x)), {std::tanh(1) + std::erf(1), std::tanh(4) + std::erf(4)}));
  CHECK(near(run(sigmoid(x)), {1 / (1 + std::exp(-1)), 1 / (1 + std::exp(-4))}));
  CHECK(near(run(where(x < y, maximum(x, 2.0F), minimum(x, 3.0F))), {2, 3}));
  CHECK(near(run((x + 0.001F).astype(DType::kBF16).astype(DType::kF32)), {1, 4}));
  CHECK(near(run(x.sum() + x.mean() + x.max() - x.min()), {10.5}));
  CHECK(
      near(run(x.sum({{0}, true}) + x.max(ReduceOptions{.axes = {-1}, .keepdims = true})), {5, 8}));

  add(context, input, input, f32(out, {1, 2}), scratch(add_scratch(context, input, input)));
  CHECK(near(out, {2, 8}));

  Floats zeros(2), all(8), gain = {6};
  const Tensor zero = f32(zeros, {1, 2}), g = f32(gain, {}), outs = f32(all, {4, 1, 2});
  const Tensor a = outs.select(0, 0), b = outs.select(0, 1);
  const Tensor c = outs.select(0, 2), d = outs.select(0, 3), loss = f32(out, {});
  const TanhL1Outputs losses[] = {{a, b, loss}, {.y = a, .diff = b, .loss = loss}};
  for (const TanhL1Outputs& outputs : losses) {
    tanh_l1(context, zero, input, outputs, scratch(tanh_l1_scratch(context, zero, input)));
    CHECK(near(all, {0, 0, -1, -4, 0, 0, 0, 0}) && out[0] == 5);
  }
  const Scratch memory = scratch(lsgan_scratch(context, input, zero, g));
  lsgan(context, input, zero, g, {a, b, c, d}, memory);
  CHECK(near(all, {0, 9, 1, 1, 0, 9, -3, -3}));
  for (const LsganOptions& options : {LsganOptions{2}, LsganOptions{.label = 2}}) {
    lsgan(context, input, zero, g, LsganOutputs{.sq_a = a, .sq_b = b, .grad_a = c, .grad_b = d},
          memory, options);
    CHECK(near(all, {1, 4, 4, 4, -3, 6, -6, -6}));
  }
}

Ids generate(Model& model, const GenerateOptions& options, FinishReason reason) {
  const RequestId request = model.add(Ids{67}, options);
  Ids tokens;
  std::optional<FinishReason> finish;
  while (!model.idle()) {
    for (const Event& event : model.step()) {
      CHECK(event.request == request && !finish);
      if (event.token) tokens.push_back(*event.token);
      finish = event.finish;
    }
  }
  CHECK(finish == reason);
  return tokens;
}

void use_engine(const std::filesystem::path& folder) {
  bool finished = false;
  const Progress progress = [&](size_t done, size_t total) { finished = done == total; };
  const ModelOptions loads[] = {{Device::cpu(), DType::kF32, 64, 1 << 20, 1, progress},
                                {.device = Device::cpu(),
                                 .dtype = DType::kF32,
                                 .max_context = 64,
                                 .cache_bytes = 1 << 20,
                                 .threads = 1,
                                 .progress = progress}};
  Model model = Model::load(folder);
  for (const ModelOptions& options : loads) {
    model = Model::load(folder, options);
    const ModelInfo& info = model.info();
    CHECK(std::exchange(finished, false));
    CHECK(info.architecture == "LlamaForCausalLM" && info.vocab == 260 && info.layers == 1);
    CHECK(info.device == Device::cpu() && !info.device_description.empty());
    CHECK(info.dtype == DType::kF32 && info.cache_dtype == DType::kF32);
    CHECK(info.parameters > 2 * 260 * 260 && info.ternary_parameters <= info.parameters);
    CHECK(info.max_context == 64 && info.cache_tokens >= 64 && info.step_tokens > 0);
    CHECK(info.weight_bytes > 0 && info.cache_bytes > 0 && info.cache_bytes <= 1 << 20);
  }
  CHECK(throws(Error::Kind::kFile, [&] { Model::load(folder / "absent"); }));

  const GenerateOptions listed{1, 2.0F, 3, 0.5F, 5, true};
  CHECK(listed.max_tokens == 1 && listed.temperature == 2 && listed.top_k == 3);
  CHECK(listed.top_p == 0.5F && listed.seed == 5U && listed.ignore_eos);

  const FinishReason stop = FinishReason::kStop, length = FinishReason::kLength;
  CHECK(generate(model, {}, stop) == Ids{68, 69});
  CHECK(generate(model, {1}, length) == Ids{68});
  // At this temperature every token is about as likely as any other, unless a filter keeps one.
  CHECK(generate(model, {9, 100.0F, 1}, stop) == Ids{68, 69});
  CHECK(generate(model, {9, 100.0F, 0, 0.001F}, stop) == Ids{68, 69});
  const Ids drawn = generate(model, {9, 100.0F, 0, 1.0F, 7, true}, length);
  const GenerateOptions named{
      .max_tokens = 9, .temperature = 100, .top_k = 0, .top_p = 1, .seed = 7, .ignore_eos = true};
  CHECK(generate(model, named, length) == drawn);
  CHECK(generate(model, {9, 100.0F, 0, 1.0F, 8, true}, length) != drawn);
  GenerateOptions assigned;
  assigned.max_tokens = 4;
  assigned.ignore_eos = true;
  CHECK(generate(model, assigned, length) == Ids{68, 69, 257, 87});

  const RequestId endless = model.add(Ids{87});
  model.step();
  CHECK(!model.idle());
  model.cancel(endless);
  CHECK(model.idle());
  const Event events[] = {{1, 2, stop}, {.request = 1, .token = 2, .finish = stop}};
  for (const Event& event : events) CHECK(event.token == 2 && event.finish == stop);

  const double peak = 1 / std::sqrt(1.0 / 260 + 1e-6), total = std::log(std::exp(peak) + 259);
  Floats logits(260);
  model.logits(Ids{64}, logits);
  CHECK(near({logits[64], logits[65]}, {0, peak}));
  model.logits(Ids{65}, logits, progress);
  CHECK(near({logits[65], logits[66]}, {0, peak}) && std::exchange(finished, false));
  const std::vector<Ids> sequences = {{64, 65, 64}, {64, 66}};
  CHECK(near(model.score(sequences, progress).at(0), {peak - total, -total}) && finished);
  const Progress refuse = [](size_t, size_t) { throw Error(Error::Kind::kDevice, "stop"); };
  CHECK(throws(Error::Kind::kDevice, [&] { model.score(sequences, refuse); }));
  Model moved = std::move(model);
  CHECK(near(moved.score(sequences).at(1), {-total}));
}

}  // namespace

int main(int, char** arguments) {
  Context first;
  first = Context(Device::cpu(), ContextOptions{1, nullptr});
  first = Context(Device::cpu(), {.threads = 1, .stream = nullptr});
  const Context context = std::move(first);
  CHECK(context.device() == Device::cpu() && !context.description().empty());
  CHECK(cuda_device_count() >= 0);
  use_tensors();
  use_attention(context);
  use_ternary(context);
  use_fused(context);
  context.check();
  use_engine(arguments[1]);
}
