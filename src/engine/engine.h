// A loaded model with everything that runs it. It has no locks; a Session decides who uses it.
#pragma once

#include "engine/decoder.h"
#include "engine/scheduler.h"

namespace trine {

struct Engine {
  Engine(TensorSource& source, const ModelOptions& options,
         std::span<const int64_t> more_stop_tokens);

  ModelSpec spec;
  ModelInfo info;
  Context context;
  DecoderSizes sizes;
  Decoder decoder;
  PagePool pool;
  RunQueue queue;
  Scheduler scheduler;

 private:
  // Also completes `sizes` and `info`.
  Decoder load_decoder(TensorSource& source, const ModelOptions& options);
};

}  // namespace trine
