// What all C functions share: struct sizes, tensors, contexts and errors.
#include <exception>
#include <thread>

#include "harness/c_api.h"

namespace trine::test {
namespace {

// A struct as a later header might declare it.
template <class Struct>
struct Grown {
  Grown(const Struct& start) : known(start) { known.struct_size = sizeof(Grown); }

  Struct known;
  int64_t added = 0;
};

class CRules : public CApiTest {
 protected:
  // out = [11, 22, 33]
  trine_add_args sum_into(const Tensor& out) {
    auto args = blank<trine_add_args>();
    args.a = input(Values::list({1, 2, 3}));
    args.b = input(Values::list({10, 20, 30}));
    args.out = c(out);
    EXPECT_TRUE(ok(trine_add_scratch(c_context, &args, &args.scratch_bytes)));
    scratch_ =
        Array::allocate(context(), DType::kU8, {static_cast<int64_t>(args.scratch_bytes) + 1});
    args.scratch = scratch_.view.data();
    return args;
  }

 private:
  Array scratch_;
};
TRINE_ON_TARGETS(CRules, each_device());

TEST_P(CRules, AnOlderStructTakesDefaultsForWhatItLacks) {
  const TestTensor out(context(), DType::kF32, Dims{3});
  trine_add_args args = sum_into(out);
  trine_tensor a = *args.a;
  args.a = &a;
  // A tensor that is cut off before its device lies on the CPU.
  a.struct_size = offsetof(trine_tensor, device);
  a.device = -1;
  if (on_gpu()) {
    EXPECT_TRUE(fails(trine_add(c_context, &args), "must be on cuda:0, got cpu"));
  } else {
    ASSERT_TRUE(ok(trine_add(c_context, &args)));
    EXPECT_TRUE(identical(out.read(), Values::list({11, 22, 33})));
  }
  args.struct_size = offsetof(trine_add_args, out);
  EXPECT_TRUE(fails(trine_add(c_context, &args), "trine_add: out must not be null"));

  const trine_context_args older{
      offsetof(trine_context_args, threads), device(), 0, nullptr, -1, -1};
  trine_context* made = nullptr;
  EXPECT_TRUE(ok(trine_context_create(&older, &made)));
  trine_context_destroy(made);
}

TEST_P(CRules, ANewerStructIsRefusedOnlyIfItUsesWhatIsNew) {
  const TestTensor out(context(), DType::kF32, Dims{3});
  Grown args(sum_into(out));
  Grown a(*args.known.a);
  args.known.a = &a.known;

  args.added = int64_t{1} << 56;
  EXPECT_TRUE(fails(trine_add(c_context, &args.known), "trine_add: args sets a field that trine"));
  std::swap(args.added, a.added);
  EXPECT_TRUE(fails(trine_add(c_context, &args.known), "trine_add: a sets a field that trine"));
  EXPECT_TRUE(identical(out.read(), Values::filled({3}, kNan)));
  a.added = 0;
  ASSERT_TRUE(ok(trine_add(c_context, &args.known)));
  EXPECT_TRUE(identical(out.read(), Values::list({11, 22, 33})));
}

TEST_P(CRules, ASizeThatNoStructHasIsRefused) {
  auto args = blank<trine_add_args>();
  for (const size_t size : {size_t{0}, size_t{4}, sizeof(args) - 1, size_t{1} << 40}) {
    args.struct_size = size;
    EXPECT_TRUE(fails(trine_add(c_context, &args),
                      concat("args.struct_size must be the sizeof of its struct, got ", size)));
  }
}

TEST_P(CRules, AResultFillsExactlyTheCallersStruct) {
  auto older = blank<trine_context_info>();
  older.struct_size = offsetof(trine_context_info, description);
  older.description = "untouched";
  ASSERT_TRUE(ok(trine_context_get_info(c_context, &older)));
  EXPECT_EQ(older.struct_size, offsetof(trine_context_info, description));
  EXPECT_EQ(older.device, device());
  EXPECT_STREQ(older.description, "untouched");

  Grown newer(older);
  newer.added = -1;
  ASSERT_TRUE(ok(trine_context_get_info(c_context, &newer.known)));
  EXPECT_EQ(newer.known.struct_size, sizeof(newer));
  EXPECT_EQ(newer.known.description, Context(target().device).description());
  EXPECT_EQ(newer.added, 0);
}

TEST_P(CRules, TensorsAreDenseUnlessTheyHaveStrides) {
  const Values values = Random().integers({2, 3}, -9, 9);
  const TestTensor out(context(), DType::kF16, Dims{2, 3}, kScattered);
  trine_tensor* dense = input(values, DType::kBF16);
  dense->strides = nullptr;
  trine_tensor* zero = input(Values::filled({}, 0));
  zero->shape = zero->strides = nullptr;
  auto args = blank<trine_add_args>();
  args.a = dense;
  args.b = zero;
  args.out = c(out);
  ASSERT_TRUE(run(trine_add, trine_add_scratch, args));
  EXPECT_TRUE(identical(out.read(), values));
}

TEST_P(CRules, ABadTensorIsNamed) {
  const TestTensor out(context(), DType::kF32, Dims{3});
  const trine_add_args good = sum_into(out);
  const auto with = [&](auto trine_tensor::* field, auto value) {
    trine_tensor b = *good.b;
    b.*field = value;
    trine_add_args args = good;
    args.b = &b;
    return trine_add(c_context, &args);
  };
  const int64_t negative = -1;
  const int64_t huge = INT64_MAX;
  using T = trine_tensor;
  EXPECT_TRUE(fails(with(&T::struct_size, 0), "trine_add: b.struct_size must be"));
  EXPECT_TRUE(fails(with(&T::rank, 9), "trine_add: b.rank must be from 0 to 8, got 9"));
  EXPECT_TRUE(fails(with(&T::rank, -1), "b.rank must be from 0 to 8, got -1"));
  EXPECT_TRUE(fails(with(&T::shape, nullptr), "trine_add: b.shape must not be null"));
  EXPECT_TRUE(
      fails(with(&T::shape, &negative), "trine_add: b: Tensor: sizes must not be negative"));
  EXPECT_TRUE(fails(with(&T::strides, &huge), "trine_add: b: Tensor: strides"));
  EXPECT_TRUE(fails(with(&T::device, 3), "b.device must be a trine_device from 0 to 2, got 3"));
  EXPECT_TRUE(fails(with(&T::device_index, 1), on_gpu() ? "got cuda:1" : "b.device_index is only"));
  EXPECT_TRUE(fails(with(&T::data, nullptr), "add: argument 1 has shape [3] but a null pointer"));
  for (const trine_dtype dtype : {0, 9, -1}) {
    EXPECT_TRUE(fails(with(&T::dtype, dtype), "b.dtype must be a trine_dtype", TRINE_ERROR_TYPE));
  }
  EXPECT_TRUE(fails(with(&T::dtype, TRINE_DTYPE_F8_E4M3), "got fp8 e4m3", TRINE_ERROR_TYPE));
  EXPECT_TRUE(identical(out.read(), Values::filled({3}, kNan)));
}

TEST_P(CRules, EveryOpRefusesNullPointers) {
  const auto check =
      [&]<class Args>(
          const std::string& name, trine_status (*op)(const trine_context*, const Args*),
          std::type_identity_t<trine_status (*)(const trine_context*, const Args*, size_t*)>
              query) {
        const auto args = blank<Args>();
        EXPECT_TRUE(fails(op(nullptr, &args), name + ": context must not be null"));
        EXPECT_TRUE(fails(op(c_context, nullptr), name + ": args must not be null"));
        EXPECT_TRUE(fails(op(c_context, &args), " must not be null"));
        if (query == nullptr) return;
        size_t bytes = 7;
        EXPECT_TRUE(
            fails(query(c_context, &args, nullptr), name + "_scratch: bytes must not be null"));
        EXPECT_TRUE(fails(query(c_context, &args, &bytes), " must not be null"));
        EXPECT_EQ(bytes, 7);
      };
  check("trine_cache_write", trine_cache_write, nullptr);
  check("trine_attention", trine_attention, trine_attention_scratch);
  check("trine_attention_backward", trine_attention_backward, trine_attention_backward_scratch);
  check("trine_paged_attention", trine_paged_attention, trine_paged_attention_scratch);
  check("trine_merge_attention", trine_merge_attention, nullptr);
  check("trine_ternary_linear", trine_ternary_linear, trine_ternary_linear_scratch);
  check("trine_fused_run", trine_fused_run, trine_fused_run_scratch);
  check("trine_add", trine_add, trine_add_scratch);
  check("trine_tanh_l1", trine_tanh_l1, trine_tanh_l1_scratch);
  check("trine_lsgan", trine_lsgan, trine_lsgan_scratch);

  const TestTensor out(context(), DType::kF32, Dims{3});
  trine_add_args args = sum_into(out);
  args.scratch = nullptr;
  args.scratch_bytes = 1;
  EXPECT_TRUE(fails(trine_add(c_context, &args), "trine_add: scratch must not be null"));
}

TEST(CHandles, MayNotBeNullExceptToDestroy) {
  for (const trine_status status : {trine_cuda_device_count(nullptr),
                                    trine_context_create(nullptr, nullptr),
                                    trine_context_get_info(nullptr, nullptr),
                                    trine_context_check(nullptr),
                                    trine_ternary_weight_create(nullptr, nullptr, nullptr),
                                    trine_ternary_weight_to(nullptr, nullptr, nullptr),
                                    trine_ternary_weight_get_info(nullptr, nullptr),
                                    trine_ternary_weight_export(nullptr, nullptr),
                                    trine_expr_create(nullptr, nullptr),
                                    trine_fused_create(nullptr, nullptr),
                                    trine_fused_get_result(nullptr, 0, nullptr),
                                    trine_fused_explain(nullptr, nullptr, nullptr, 0, nullptr),
                                    trine_model_load(nullptr, nullptr),
                                    trine_model_get_info(nullptr, nullptr),
                                    trine_model_logits(nullptr, nullptr),
                                    trine_model_score(nullptr, nullptr),
                                    trine_model_add(nullptr, nullptr, nullptr),
                                    trine_model_step(nullptr, nullptr),
                                    trine_model_get_event(nullptr, 0, nullptr),
                                    trine_model_cancel(nullptr, 0),
                                    trine_model_idle(nullptr, nullptr)}) {
    EXPECT_EQ(status, TRINE_ERROR_VALUE);
  }
  trine_context_destroy(nullptr);
  trine_ternary_weight_destroy(nullptr);
  trine_expr_destroy(nullptr);
  trine_fused_destroy(nullptr);
  trine_model_destroy(nullptr);
}

TEST(CContexts, TakeTheirOptionsAndAreNullAfterAFailure) {
  auto args = blank<trine_context_args>();
  args.threads = 3;
  trine_context* context = nullptr;
  ASSERT_TRUE(ok(trine_context_create(&args, &context)));
  const Owned<trine_context> owner(context, trine_context_destroy);
  auto info = blank<trine_context_info>();
  ASSERT_TRUE(ok(trine_context_get_info(context, &info)));
  EXPECT_EQ(info.description, Context({}, {.threads = 3}).description());

  args.device = TRINE_DEVICE_CUDA;
  ASSERT_TRUE(ok(trine_cuda_device_count(&args.device_index)));
  EXPECT_EQ(args.device_index, cuda_device_count());
  EXPECT_TRUE(fails(trine_context_create(&args, &context), "cannot use cuda", TRINE_ERROR_DEVICE));
  EXPECT_EQ(context, nullptr);
  args.reserved = 1;
  EXPECT_TRUE(fails(trine_context_create(&args, &context), "args.reserved must be 0, got 1"));
}

TEST(CErrors, BelongToTheirThreadAndOutlastASuccess) {
  trine_context_check(nullptr);
  const char* mine = trine_last_error();
  std::thread([] {
    EXPECT_STREQ(trine_last_error(), "");
    EXPECT_TRUE(fails(trine_model_cancel(nullptr, 0), "trine_model_cancel: model"));
  }).join();
  int32_t count = 0;
  EXPECT_TRUE(ok(trine_cuda_device_count(&count)));
  EXPECT_EQ(trine_last_error(), mine);
  EXPECT_STREQ(mine, "trine_context_check: context must not be null");
}

TEST(CErrors, StandForWhateverWasThrown) {
  const auto thrown = [](const auto& error) {
    const std::exception_ptr held = std::make_exception_ptr(error);
    return c_api::guarded("f", [&](const c_api::Call&) { std::rethrow_exception(held); });
  };
  EXPECT_TRUE(fails(thrown(Error(Error::Kind::kMemory, "full")), "full", TRINE_ERROR_MEMORY));
  EXPECT_TRUE(fails(thrown(std::bad_alloc()), "f: out of memory", TRINE_ERROR_MEMORY));
  EXPECT_TRUE(fails(thrown(std::out_of_range("far")), "f: far", TRINE_ERROR_OTHER));
  EXPECT_TRUE(fails(thrown(5), "f: an exception of an unknown type", TRINE_ERROR_OTHER));
}

}  // namespace
}  // namespace trine::test
