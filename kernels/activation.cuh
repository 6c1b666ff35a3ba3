// The MLP's activations.
#pragma once
#include "step.cuh"

INLINE float times_sigmoid(float value, float of) { return value * fast_reciprocal(1.0f + fast_exp2(-LOG2_E * of)); }
INLINE float gated(float gate, float up) { return times_sigmoid(gate, gate) * up; }
INLINE float gelu(float x) { return times_sigmoid(x, x * fmaf(x * x, 0.071354816f, 1.5957692f)); }
