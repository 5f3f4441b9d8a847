// Softmax, cross-entropy and attention's weights. A block takes a row, and a thread always the same
// elements of it.

// A row's largest score, and the sum of the exponentials of the distances from that.
struct Spread {
    float top, total;
    __device__ float probability(float score) const { return expf(score - top) / total; }
};

// A NaN among the scores makes the total NaN.
HELPER Spread spread_of(const float* scores, i64 length, i64 stride) {
    float top = NEGATIVE_INFINITY, total = 0.0f;
    EACH_IN_ROW(at, length) top = Max::of(top, scores[at * stride]);
    top = over_block<Max>(top);
    EACH_IN_ROW(at, length) total += expf(scores[at * stride] - top);
    return {top, over_block<Sum>(total)};
}

KERNEL dltop_softmax(float* output, const float* scores, i64 rows, i64 length, i64 inner, i64 logarithmic) {
    EACH_ROW(row, rows) {
        const i64 start = row_start(row, length, inner);
        const Spread spread = spread_of(scores + start, length, inner);
        const float shift = logf(spread.total);
        EACH_IN_ROW(at, length) {
            const float score = scores[start + at * inner];
            output[start + at * inner] = logarithmic ? score - spread.top - shift : spread.probability(score);
        }
    }
}

KERNEL dltop_cross_entropy(float* losses, const float* scores, const i64* targets, i64 rows, i64 classes,
                           Fault* fault, i64 check) {
    EACH_ROW(row, rows) {
        const float* own = scores + row * classes;
        const Spread spread = spread_of(own, classes, 1);
        if (threadIdx.x == 0) {
            const bool is_class = is_within(targets[row], classes, fault, check);
            losses[row] = is_class ? logf(spread.total) + (spread.top - own[targets[row]]) : NOT_A_NUMBER;
        }
    }
}

KERNEL dltop_cross_entropy_backward(float* grads, const float* scores, const i64* targets, i64 rows,
                                    i64 classes, const float* gradient) {
    const float factor = *gradient / (float)rows;
    EACH_ROW(row, rows) {
        const float* own = scores + row * classes;
        const Spread spread = spread_of(own, classes, 1);
        EACH_IN_ROW(at, classes)
            grads[row * classes + at] = factor * (spread.probability(own[at]) - (at == targets[row] ? 1.0f : 0.0f));
    }
}

// In place. Of each head's `queries`, the first sees `seen_by_first` keys, and each next one more.
KERNEL dltop_attention_weights(float* weights, i64 rows, i64 length, i64 queries, i64 seen_by_first) {
    EACH_ROW(row, rows) {
        float* own = weights + row * length;
        const i64 seen = Min::of(length, seen_by_first + row % queries);
        const Spread spread = spread_of(own, seen, 1);
        EACH_IN_ROW(at, length) own[at] = at < seen ? spread.probability(own[at]) : 0.0f;
    }
}

// In place, from the gradient for the weights to that for the scores.
KERNEL dltop_attention_slopes(float* grads, const float* weights, i64 rows, i64 length) {
    EACH_ROW(row, rows) {
        const i64 start = row * length;
        float mean = 0.0f;
        EACH_IN_ROW(at, length) mean = fmaf(grads[start + at], weights[start + at], mean);
        mean = over_block<Sum>(mean);
        EACH_IN_ROW(at, length) grads[start + at] = (grads[start + at] - mean) * weights[start + at];
    }
}
