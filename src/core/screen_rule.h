// Which tokens a screened head must rescore. Both back ends follow this one rule.
//
// Each column of the head is centred and divided by its spread, and the hidden state is multiplied
// by that spread instead. A row is then rounded to 4-bit codes with one scale, and the state to
// int8 codes. Their product is a sum of integers, so it has no rounding error of its own.
//
// Both roundings first add a fixed random offset for each column, the dither. The weights' dither
// is subtracted again after the product, which makes a row's errors independent and uniform over
// one step. The state's errors are independent too, have mean 0, and lie within one step. So a
// logit's error is sub-Gaussian, and exceeds kDeviations of the deviation below with a probability
// under exp(-kDeviations^2 / 2), for any head and state that were chosen without knowing the
// dither.
//
// The tokens are dealt into kScreenGroups groups, and the apparent best of each, its leader, is
// rescored first. The k-th best leader is a lower bound on the k-th best logit. A candidate is a
// token that may reach that bound. Every comparison makes a candidate of a NaN.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/screen_params.h"

namespace trine {

inline constexpr float kDeviations = 7;
// Without top-k, a token is a candidate if its probability may exceed this.
inline constexpr float kLeastProbability = 1e-7F;

// Likely tokens tend to have neighbouring ids, so a group takes only a short run at a time.
inline constexpr int kScreenGroups = 256;
// With a larger top-k, much of the vocabulary would be a candidate.
inline constexpr int kMostScreenedTopK = kScreenGroups / 2;
inline constexpr int kScreenRun = 8;

// The token with this index in a group. It rises with the index.
TRINE_HOST_DEVICE constexpr int token_in_group(int group, int index) {
  return (index / kScreenRun * kScreenGroups + group) * kScreenRun + index % kScreenRun;
}

// The number of best tokens among which a row draws, or 0 if it may draw any.
TRINE_HOST_DEVICE inline int64_t drawn_among(const GenerateOptions& options) {
  return options.temperature <= 0 ? 1 : options.top_k;
}

// The rule for one row of logits.
class ScreenRule {
 public:
  ScreenRule() = default;  // For shared memory.
  TRINE_HOST_DEVICE ScreenRule(const RescoreParams& params, int64_t row)
      : input_(params.inputs[row]),
        among_(drawn_among(params.draws[row].options)),
        temperature_(params.draws[row].options.temperature),
        half_inverse_temperature_(among_ == 0 ? 0.5F / temperature_ : 0),
        screened_(params.screened),
        centre_length_(params.centre_length),
        root_width_(sqrtf(static_cast<float>(params.x.width))),
        input_length_(input_.unit * (sqrtf(input_.squares) + root_width_)),
        rounding_(static_cast<float>(params.x.width + 32) * (screened_ ? 0x1p-23F : 0x1p-22F)) {}

  TRINE_HOST_DEVICE int64_t among() const { return among_; }
  // A row that no batch would screen keeps all of the exact head's logits in one order of
  // summation. One unsigned comparison, which saves a register, finds both 0 and a large top-k.
  TRINE_HOST_DEVICE bool leaves_row_alone() const {
    return !screened_ && static_cast<uint32_t>(among_ - 1) >= kMostScreenedTopK;
  }

  // A token's approximate logit, from what RescoreParams::logits holds for it.
  TRINE_HOST_DEVICE float estimate(float stored, ScreenRow row) const {
    return screened_ ? (stored - input_.dither) * row.scale * input_.unit + input_.shift : stored;
  }

  // The most that rounding in f32 can add up to, here and in the exact product, in any order.
  TRINE_HOST_DEVICE float slack(ScreenRow row) const {
    const float length = row.scale * (row.length + root_width_) + centre_length_;
    return length * input_length_ * rounding_ + 0x1p-100F;
  }

  // A leader's share of the unnormalised probability.
  TRINE_HOST_DEVICE float weight(float leader, float best) const {
    return expf((leader - best) / temperature_);
  }

  // What a candidate must reach if among() is not 0, given the leader of that rank. The samplers
  // also keep a token whose probability rounds to that of the last one.
  TRINE_HOST_DEVICE float cutoff_at(float leader) const { return leader - temperature_ * 0x1p-14F; }

  // The same for any other row, given the best leader and the sum of all the leaders' weights.
  TRINE_HOST_DEVICE float cutoff_below(float best, float weights) const {
    return best + temperature_ * logf(kLeastProbability * weights);
  }

  TRINE_HOST_DEVICE bool is_candidate(float estimate, ScreenRow row, float cutoff) const {
    // A row that pads a batch may be all zeros. Its logits all tie, but the estimates are exact.
    if (input_.unit == 0) return estimate != 0;
    float margin = 0;
    if (screened_) {
      const float deviation = sqrtf(input_.squares * (1.0F / 12) + row.length * row.length / 4) *
                              row.scale * input_.unit;
      margin = kDeviations * deviation;
      // Such an error raises a token's expected weight no more than the second margin would.
      if (among_ == 0) margin = fminf(margin, deviation * deviation * half_inverse_temperature_);
    }
    return !(estimate + margin + slack(row) < cutoff);
  }

 private:
  ScreenInput input_;
  int64_t among_;
  float temperature_;
  float half_inverse_temperature_;
  bool screened_;
  float centre_length_;
  float root_width_;
  float input_length_;  // At least that of the state, after the spreads.
  float rounding_;
};

// Rounds one hidden state to codes, and adds up its ScreenInput.
class ScreenRounder {
 public:
  // It is 0 only if the value is, and infinite for NaN.
  TRINE_HOST_DEVICE static float magnitude(float value, const ScreenColumn& column) {
    const float product = fabsf(value * column.spread);
    return value == 0 ? 0 : product < INFINITY ? product + 0x1p-126F : INFINITY;
  }

  // `peak` is the largest magnitude() in the state.
  TRINE_HOST_DEVICE explicit ScreenRounder(float peak)
      : peak_(peak), is_usable_(peak > 0x1p-90F && peak < INFINITY) {
    input.unit = is_usable_ || peak == 0 ? peak / kInt8Peak : NAN;
  }

  TRINE_HOST_DEVICE float round(float value, const ScreenColumn& column) {
    if (!is_usable_) return 0;
    const float code = rintf(value * column.spread / peak_ * kInt8Peak + column.input_dither);
    input.shift += value * column.centre;
    input.dither += code * column.weight_dither;
    input.squares += code * code;
    return code;
  }

  ScreenInput input{};

 private:
  float peak_;
  bool is_usable_;
};

}  // namespace trine
