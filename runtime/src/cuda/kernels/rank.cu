// The positions of a row's largest or smallest elements. A block takes a row, and reads it once for
// each position.

// Keys order as the elements are to: NaN beats every number.
HELPER i64 key_of(i64 value, bool largest) { return largest ? value : ~value; }
HELPER i64 key_of(u8 value, bool largest) { return key_of((i64)value, largest); }

HELPER i64 key_of(float value, bool largest) {
    const i64 magnitude = __float_as_int(fabsf(value));
    return value != value ? MAX_INDEX : key_of(value < 0.0f ? -magnitude : magnitude, largest);
}

template <class T>
HELPER void rank(i64* output, const T* input, i64 rows, i64 length, i64 inner, i64 count, bool largest) {
    EACH_ROW(row, rows) {
        const T* own = input + row_start(row, length, inner);
        i64 last_key = MAX_INDEX, last = -1;
        for (i64 place = 0; place < count; ++place) {
            i64 best_key = ~MAX_INDEX, best = MAX_INDEX;
            EACH_IN_ROW(at, length) {
                const i64 key = key_of(own[at * inner], largest);
                const bool is_left = key < last_key || (key == last_key && at > last);
                if (is_left && (key > best_key || best == MAX_INDEX)) {
                    best_key = key;
                    best = at;
                }
            }
            last_key = over_block<Max>(best_key);
            last = over_block<Min>(best_key == last_key ? best : MAX_INDEX);
            if (threadIdx.x == 0) output[row_start(row, count, inner) + place * inner] = last;
        }
    }
}

#define RANK(name, T)                                                                                    \
    KERNEL name(i64* output, const T* input, i64 rows, i64 length, i64 inner, i64 count, i64 largest) { \
        rank(output, input, rows, length, inner, count, largest);                                       \
    }

RANK(dltop_rank_values, float)
RANK(dltop_rank_indices, i64)
RANK(dltop_rank_flags, u8)
