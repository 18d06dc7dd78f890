#include "trine/ternary.h"

#include <algorithm>

#include "c_api/call.h"
#include "core/check.h"

using namespace trine;
using namespace trine::c_api;

struct trine_ternary_weight {
  TernaryWeight value;
};

namespace {

PackedFormat packing(trine_weight_format format) {
  return format == TRINE_WEIGHT_ROW2 ? PackedFormat::kRow2 : PackedFormat::kHf;
}

TernaryWeight make_weight(const Call& call, const Context& context,
                          const trine_ternary_weight_args& in) {
  call.choice("format", "trine_weight_format", in.format, 0, TRINE_WEIGHT_QUANTIZE);
  const Tensor data = call.tensor("data", in.data);
  if (in.format == TRINE_WEIGHT_DENSE || in.format == TRINE_WEIGHT_QUANTIZE) {
    if (in.scale != nullptr || in.scales != nullptr) {
      call.fail("scale and scales must be null for a format of floats, which finds its own");
    }
    return in.format == TRINE_WEIGHT_DENSE ? TernaryWeight::from_dense(context, data)
                                           : TernaryWeight::quantize(context, data);
  }
  const TernaryScale scale = call.scale("scales", in.scale, in.scales);
  return in.format == TRINE_WEIGHT_TRITS
             ? TernaryWeight::from_trits(context, data, scale)
             : TernaryWeight::from_packed(context, data, packing(in.format), scale);
}

TernaryLinearOptions options_of(const Call& call, const trine_ternary_linear_args& in) {
  call.choice("activations", "trine_activations", in.activations, 0, TRINE_ACTIVATIONS_INT8);
  const bool int8 = in.activations == TRINE_ACTIVATIONS_INT8;
  return {call.optional_tensor("bias", in.bias), int8 ? Activations::kInt8 : Activations::kFloat};
}

}  // namespace

trine_status trine_ternary_weight_create(const trine_context* context,
                                         const trine_ternary_weight_args* args,
                                         trine_ternary_weight** weight) {
  return guarded(__func__, [&](const Call& call) {
    trine_ternary_weight*& made = call.new_handle("weight", weight);
    made = new trine_ternary_weight{make_weight(call, call.context(context), call.read(args))};
  });
}

trine_status trine_ternary_weight_to(const trine_context* context,
                                     const trine_ternary_weight* source,
                                     trine_ternary_weight** weight) {
  return guarded(__func__, [&](const Call& call) {
    trine_ternary_weight*& made = call.new_handle("weight", weight);
    made =
        new trine_ternary_weight{call.required("source", source).value.to(call.context(context))};
  });
}

void trine_ternary_weight_destroy(trine_ternary_weight* weight) { delete weight; }

trine_status trine_ternary_weight_get_info(const trine_ternary_weight* weight,
                                           trine_ternary_weight_info* info) {
  return guarded(__func__, [&](const Call& call) {
    const TernaryWeight& value = call.required("weight", weight).value;
    trine_ternary_weight_info known{};
    std::ranges::copy(value.shape(), known.shape);
    std::ranges::copy(value.scale_shape(), known.scale_shape);
    known.scale_rank = value.scale_shape().size();
    known.nbytes = value.nbytes();
    known.device = to_c(value.device());
    known.device_index = value.device().index;
    call.write("info", info, known);
  });
}

trine_status trine_ternary_weight_export(const trine_ternary_weight* weight,
                                         const trine_ternary_weight_export_args* args) {
  const char* function = __func__;
  return guarded(function, [&](const Call& call) {
    const TernaryWeight& value = call.required("weight", weight).value;
    const auto in = call.read(args);
    call.choice("format", "trine_weight_format", in.format, 0, TRINE_WEIGHT_HF);
    const bool packed = in.format != TRINE_WEIGHT_TRITS;
    const std::optional<Tensor> data = call.optional_tensor("data", in.data);
    const std::optional<Tensor> scales = call.optional_tensor("scales", in.scales);

    // Both outputs are checked before either is written, so that a failed call changes nothing.
    OpCheck check(function, Device::cpu());
    if (data) {
      check.shape("data", *data, packed ? value.packed_shape(packing(in.format)) : value.shape(),
                  "the format's shape");
      check.typed_output("data", *data, packed ? DType::kU8 : DType::kI8);
    }
    if (scales) {
      check.shape("scales", *scales, value.scale_shape(), "scale_shape");
      check.typed_output("scales", *scales, DType::kF32);
      value.scale(*scales);
    }
    if (data) packed ? value.to_packed(packing(in.format), *data) : value.trits(*data);
  });
}

trine_status trine_ternary_linear(const trine_context* context,
                                  const trine_ternary_linear_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    ternary_linear(on, call.tensor("x", in.x), call.required("weight", in.weight).value,
                   call.tensor("out", in.out), call.scratch(in), options_of(call, in));
  });
}

trine_status trine_ternary_linear_scratch(const trine_context* context,
                                          const trine_ternary_linear_args* args, size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    return ternary_linear_scratch(on, call.tensor("x", in.x),
                                  call.required("weight", in.weight).value, options_of(call, in));
  });
}
