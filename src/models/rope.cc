// Each kind of RoPE divides some of the default frequencies by a factor, as transformers does.
#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "io/file_limits.h"

namespace trine {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// transformers 5 writes rope_parameters; older files have rope_theta and rope_scaling.
JsonObject rope_settings(const JsonObject& file) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (file.has(key) && !file.object(key).keys().empty()) return file.object(key);
  }
  return JsonObject::parse("{}", "rope_parameters");
}

// `kept` is 1 to leave the frequency as it is, and 0 to divide it by the whole factor.
float blend(float frequency, double kept, double factor) {
  kept = std::clamp(kept, 0.0, 1.0);
  return static_cast<float>(frequency * (kept + (1 - kept) / factor));
}

// Llama 3 divides the low frequencies by the factor, keeps the high ones, and blends those between.
void stretch_as_llama3(const JsonObject& rope, double trained_length, ModelSpec& spec) {
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high <= low) rope.fail("high_freq_factor must be above low_freq_factor");
  for (float& frequency : spec.rope_frequencies) {
    const double turns = trained_length * frequency / kTurn;
    frequency = blend(frequency, (turns - low) / (high - low), rope.positive("factor"));
  }
}

double yarn_magnitude(const JsonObject& rope, double factor) {
  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  const double above = rope.non_negative("mscale");
  const double below = rope.non_negative("mscale_all_dim");
  return rope.positive("attention_factor",
                       above != 0 && below != 0 ? gain(above) / gain(below) : gain(1));
}

// YaRN does the same, but blends by the index of a frequency, and also scales q and k.
void stretch_as_yarn(const JsonObject& rope, double trained_length, double theta, ModelSpec& spec) {
  if (theta == 1) rope.fail("yarn needs a rope_theta other than 1");
  const double factor =
      rope.positive("factor", static_cast<double>(spec.max_positions) / trained_length);
  const auto dim = static_cast<double>(spec.dim);
  const auto index_with_turns = [&](const char* key, double fallback) {
    const double turns = rope.non_negative(key) != 0 ? rope.non_negative(key) : fallback;
    return dim * std::log(trained_length / (turns * kTurn)) / (2 * std::log(theta));
  };
  double low = index_with_turns("beta_fast", 32);
  double high = index_with_turns("beta_slow", 1);
  // transformers takes a missing key as true, and null as false.
  if (rope.flag("truncate", !rope.is_null("truncate"))) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, dim - 1);
  if (low == high) high += 0.001;
  double index = 0;
  for (float& frequency : spec.rope_frequencies) {
    frequency = blend(frequency, 1 - (index++ - low) / (high - low), factor);
  }
  spec.rope_magnitude = static_cast<float>(yarn_magnitude(rope, factor));
  // Users add the settings to lengthen the context, and leave max_position_embeddings alone.
  const double stretched = std::min<double>(factor * trained_length, kMaxPositions);
  spec.max_positions = std::max(spec.max_positions, static_cast<int64_t>(stretched));
}

}  // namespace

void read_rope(const JsonObject& file, double default_theta, ModelSpec& spec) {
  const JsonObject rope = rope_settings(file);
  for (const std::string& key : rope.keys()) {
    if (key.ends_with("_attention")) rope.fail("RoPE settings for ", key, " are not supported");
  }
  if (rope.positive("partial_rotary_factor", file.positive("partial_rotary_factor", 1)) != 1) {
    file.fail("a partial_rotary_factor other than 1 is not supported");
  }
  const double theta = rope.positive("rope_theta", file.positive("rope_theta", default_theta));
  for (int64_t i = 0; i < spec.dim; i += 2) {
    // In f32, as transformers computes it: models were trained with these roundings.
    const float exponent = static_cast<float>(i) / static_cast<float>(spec.dim);
    spec.rope_frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }

  const auto trained_length = [&] {
    const char* key = "original_max_position_embeddings";
    return file.positive(key, rope.positive(key, spec.max_positions));
  };
  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (type == "linear") {
    const auto factor = static_cast<float>(rope.positive("factor"));
    for (float& frequency : spec.rope_frequencies) frequency /= factor;
  } else if (type == "llama3") {
    stretch_as_llama3(rope, trained_length(), spec);
  } else if (type == "yarn") {
    stretch_as_yarn(rope, trained_length(), theta, spec);
  } else if (type != "default") {
    rope.fail("the RoPE type ", type,
              " is not supported; trine runs default, linear, llama3 and yarn");
  }
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!std::ranges::all_of(spec.rope_frequencies, is_finite) || !is_finite(spec.rope_magnitude)) {
    file.fail("the RoPE settings give numbers past the range of f32");
  }
}

}  // namespace trine
