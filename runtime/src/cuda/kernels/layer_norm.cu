// Layer norm. A block takes a row.

struct Moments {
    float mean, factor;  // One over the standard deviation.
    __device__ float standard(float value) const { return (value - mean) * factor; }
};

HELPER Moments moments_of(const float* row, i64 width, float epsilon) {
    float total = 0.0f, squares = 0.0f;
    EACH_IN_ROW(at, width) total += row[at];
    const float mean = over_block<Sum>(total) / (float)width;
    EACH_IN_ROW(at, width) squares = fmaf(row[at] - mean, row[at] - mean, squares);
    return {mean, 1.0f / sqrtf(over_block<Sum>(squares) / (float)width + epsilon)};
}

KERNEL dltop_layer_norm(float* output, const float* input, const float* weight, const float* bias, i64 rows,
                        i64 width, float epsilon) {
    EACH_ROW(row, rows) {
        const i64 start = row * width;
        const Moments moments = moments_of(input + start, width, epsilon);
        EACH_IN_ROW(at, width) output[start + at] = fmaf(moments.standard(input[start + at]), weight[at], bias[at]);
    }
}

// `terms`, summed over the rows, give the gradient for the weight.
KERNEL dltop_layer_norm_backward(float* grads, float* terms, const float* gradient, const float* input,
                                 const float* weight, i64 rows, i64 width, float epsilon) {
    EACH_ROW(row, rows) {
        const i64 start = row * width;
        const Moments moments = moments_of(input + start, width, epsilon);
        float plain = 0.0f, weighted = 0.0f;
        EACH_IN_ROW(at, width) {
            const float term = gradient[start + at] * moments.standard(input[start + at]);
            terms[start + at] = term;
            plain = fmaf(gradient[start + at], weight[at], plain);
            weighted = fmaf(term, weight[at], weighted);
        }
        const float shift = over_block<Sum>(plain) / (float)width;
        const float slant = over_block<Sum>(weighted) / (float)width;
        EACH_IN_ROW(at, width) {
            const float centred = fmaf(gradient[start + at], weight[at], -shift);
            grads[start + at] = fmaf(moments.standard(input[start + at]), -slant, centred) * moments.factor;
        }
    }
}
