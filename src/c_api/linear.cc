#include "trine/linear.h"

#include "c_api/weights.h"
#include "core/check.h"

using namespace trine;
using namespace trine::c_api;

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

IntWeight make_weight(const Call& call, const Context& context, const trine_int_weight_args& in) {
  if ((in.codes == nullptr) == (in.matrix == nullptr)) call.fail("give either codes or matrix");
  if (in.matrix != nullptr) {
    if (in.scales != nullptr || in.offsets != nullptr) {
      call.fail("scales and offsets must be null for a matrix of floats, which finds its own");
    }
    return IntWeight::quantize(context, call.tensor("matrix", in.matrix), in.bits,
                               unless_zero(in.group));
  }
  if (in.group != 0) call.fail("group must be 0 with codes, since the shape of scales gives it");
  return IntWeight::from_codes(context, call.tensor("codes", in.codes),
                               call.tensor("scales", in.scales), in.bits,
                               call.optional_tensor("offsets", in.offsets));
}

template <class Handle, class Args>
trine_status create(const char* function, const trine_context* context, const Args* args,
                    Handle** weight) {
  return guarded(function, [&](const Call& call) {
    Handle*& made = call.new_handle("weight", weight);
    made = new Handle{make_weight(call, call.context(context), call.read(args))};
  });
}

template <class Handle>
trine_status move_to(const char* function, const trine_context* context, const Handle* source,
                     Handle** weight) {
  return guarded(function, [&](const Call& call) {
    Handle*& made = call.new_handle("weight", weight);
    made = new Handle{call.required("source", source).value.to(call.context(context))};
  });
}

// The fields that both kinds of weight have.
template <class Info, class Weight>
Info info_of(const Weight& weight) {
  Info info{};
  std::ranges::copy(weight.shape(), info.shape);
  std::ranges::copy(weight.scale_shape(), info.scale_shape);
  info.scale_rank = weight.scale_shape().size();
  info.nbytes = weight.nbytes();
  info.device = to_c(weight.device());
  info.device_index = weight.device().index;
  return info;
}

// An export checks all its outputs before it writes any, so that a failed call changes nothing.
void check_output(OpCheck& check, const char* name, const std::optional<Tensor>& out, DType dtype,
                  const Dims& shape, const char* axes) {
  if (!out) return;
  check.shape(name, *out, shape, axes);
  check.typed_output(name, *out, dtype);
}

template <class Args>
LinearOptions options_of(const Call& call, const Args& in) {
  return {call.optional_tensor("bias", in.bias), activations_of(call, in.activations)};
}

}  // namespace

trine_status trine_ternary_weight_create(const trine_context* context,
                                         const trine_ternary_weight_args* args,
                                         trine_ternary_weight** weight) {
  return create(__func__, context, args, weight);
}

trine_status trine_ternary_weight_to(const trine_context* context,
                                     const trine_ternary_weight* source,
                                     trine_ternary_weight** weight) {
  return move_to(__func__, context, source, weight);
}

void trine_ternary_weight_destroy(trine_ternary_weight* weight) { delete weight; }

trine_status trine_ternary_weight_get_info(const trine_ternary_weight* weight,
                                           trine_ternary_weight_info* info) {
  return guarded(__func__, [&](const Call& call) {
    const TernaryWeight& value = call.required("weight", weight).value;
    call.write("info", info, info_of<trine_ternary_weight_info>(value));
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

    OpCheck check(function, Device::cpu());
    check_output(check, "data", data, packed ? DType::kU8 : DType::kI8,
                 packed && data ? value.packed_shape(packing(in.format)) : value.shape(),
                 "the format's shape");
    check_output(check, "scales", scales, DType::kF32, value.scale_shape(), "scale_shape");
    if (scales) value.scale(*scales);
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

trine_status trine_int_weight_create(const trine_context* context,
                                     const trine_int_weight_args* args, trine_int_weight** weight) {
  return create(__func__, context, args, weight);
}

trine_status trine_int_weight_to(const trine_context* context, const trine_int_weight* source,
                                 trine_int_weight** weight) {
  return move_to(__func__, context, source, weight);
}

void trine_int_weight_destroy(trine_int_weight* weight) { delete weight; }

trine_status trine_int_weight_get_info(const trine_int_weight* weight,
                                       trine_int_weight_info* info) {
  return guarded(__func__, [&](const Call& call) {
    const IntWeight& value = call.required("weight", weight).value;
    auto known = info_of<trine_int_weight_info>(value);
    known.bits = value.bits();
    known.has_offsets = value.has_offset() ? 1 : 0;
    call.write("info", info, known);
  });
}

trine_status trine_int_weight_export(const trine_int_weight* weight,
                                     const trine_int_weight_export_args* args) {
  const char* function = __func__;
  return guarded(function, [&](const Call& call) {
    const IntWeight& value = call.required("weight", weight).value;
    const auto in = call.read(args);
    const std::optional<Tensor> codes = call.optional_tensor("codes", in.codes);
    const std::optional<Tensor> scales = call.optional_tensor("scales", in.scales);
    const std::optional<Tensor> offsets = call.optional_tensor("offsets", in.offsets);

    OpCheck check(function, Device::cpu());
    check_output(check, "codes", codes, DType::kI8, value.shape(), "[N, K]");
    check_output(check, "scales", scales, DType::kF32, value.scale_shape(), "scale_shape");
    check_output(check, "offsets", offsets, DType::kF32, value.scale_shape(), "scale_shape");
    if (codes) value.codes(*codes);
    if (scales) value.scale(*scales);
    if (offsets) value.offset(*offsets);
  });
}

trine_status trine_linear(const trine_context* context, const trine_linear_args* args) {
  return run_op(__func__, context, args, [](const Call& call, const Context& on, const auto& in) {
    visit_weight(call, in, [&](const auto& weight) {
      linear(on, call.tensor("x", in.x), weight, call.tensor("out", in.out), call.scratch(in),
             options_of(call, in));
    });
  });
}

trine_status trine_linear_scratch(const trine_context* context, const trine_linear_args* args,
                                  size_t* bytes) {
  return run_query(__func__, context, args, bytes, [](const Call& call, auto& on, const auto& in) {
    return visit_weight(call, in, [&](const auto& weight) {
      return linear_scratch(on, call.tensor("x", in.x), weight, options_of(call, in));
    });
  });
}
