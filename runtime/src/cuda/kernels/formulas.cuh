// What generated kernels call. NVRTC is told not to contract, so only fmaf rounds once.

HELPER float plus(float x, float y) { return x + y; }
HELPER float minus(float x, float y) { return x - y; }
HELPER float times(float x, float y) { return x * y; }
HELPER float over(float x, float y) { return x / y; }

// NaN wins.
HELPER float maximum(float x, float y) { return y != y || x < y ? y : x; }
HELPER float minimum(float x, float y) { return y != y || x > y ? y : x; }

HELPER float at_least(float x, float y) { return x >= y ? 1.0f : 0.0f; }
HELPER float above(float x, float y) { return x == y ? 0.5f : x > y ? 1.0f : 0.0f; }
HELPER float choose(float x, float y, float z) { return x == 0.0f ? z : y; }
HELPER float sign(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : 0.0f; }
HELPER float relu(float x) { return x < 0.0f ? 0.0f : x; }

HELPER float sigmoid(float x) {
    const float small = expf(-fabsf(x));
    return (x < 0.0f ? small : 1.0f) / (small + 1.0f);
}

HELPER float normal_probability(float x) { return 0.5f * erfcf(x * -0.70710678f); }
HELPER float gelu(float x) { return x * normal_probability(x); }

HELPER float tanh_backward(float x, float y) { return x * fmaf(y, -y, 1.0f); }
HELPER float sigmoid_backward(float x, float y) { return x * y * (1.0f - y); }
HELPER float relu_backward(float x, float y) { return y == 0.0f ? 0.0f : x; }

HELPER float gelu_backward(float x, float y) {
    return x * fmaf(y, 0.39894228f * expf(-0.5f * y * y), normal_probability(y));
}

// As Rust converts: towards zero, to the nearest index if there is none so large, and NaN to 0.
HELPER i64 truncate_to_index(float x) {
    if (fabsf(x) < 9223372036854775808.0f) return (i64)x;
    return x > 0.0f ? MAX_INDEX : x < 0.0f ? ~MAX_INDEX : 0;
}

HELPER i64 floor_divide(i64 a, i64 b, Fault* fault, i64 check) {
    if (b == 0) note_fault(fault, check, 0, 0);
    if (b == 0 || b == -1) return (u64)a * (u64)b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T> struct Row {
    T* first;
    i64 stride;
    __device__ T& operator[](i64 at) const { return first[at * stride]; }
};

// Adds, in order, the terms whose index leaves the remainder `owner` by `owners`, a power of two.
HELPER void add_own_terms(Row<float> sums, Row<float> terms, Row<i64> indices, i64 length, i64 count,
                          i64 owner, i64 owners) {
    for (i64 at = 0; at < count; ++at) {
        const i64 place = indices[at];
        if ((place & (owners - 1)) == owner && (u64)place < (u64)length) sums[place] += terms[at];
    }
}

// Moves both of Adam's means on.
HELPER float adam_direction(float grad, float& mean, float& square, float beta1, float beta2,
                            float deviation_scale, float epsilon) {
    const float new_mean = fmaf(mean, beta1, grad * (1.0f - beta1));
    const float new_square = fmaf(square, beta2, grad * grad * (1.0f - beta2));
    mean = new_mean;
    square = new_square;
    return new_mean / fmaf(sqrtf(new_square), deviation_scale, epsilon);
}
