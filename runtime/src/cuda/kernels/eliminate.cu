// Gauss-Jordan elimination with partial pivoting. A block takes a system.
//
// Its workspace has a row for each of the matrix's: that row, the right-hand sides', the row's
// largest magnitude, and two numbers that stay where they are when rows are swapped.

// A pivot this small beside both its row and its column is only what rounding left of a zero.
constexpr float NEGLIGIBLE = 2.0f * 1.1920929e-7f;
constexpr float MAX_FLOAT = 3.4028235e38f;

struct System {
    float* cells;
    i64 size, width;  // The width is of the matrix and the right-hand sides.
    __device__ float& operator()(i64 row, i64 column) const { return cells[row * (width + 3) + column]; }
    __device__ float& row_scale(i64 row) const { return (*this)(row, width); }
    __device__ float& column_scale(i64 column) const { return (*this)(column, width + 1); }
    __device__ float& factor(i64 row) const { return (*this)(row, width + 2); }
};

HELPER void measure(const System& system) {
    EACH_IN_ROW(own, system.size) {
        float in_row = 0.0f, in_column = 0.0f;
        for (i64 other = 0; other < system.size; ++other) {
            in_row = Max::of(in_row, fabsf(system(own, other)));
            in_column = Max::of(in_column, fabsf(system(other, own)));
        }
        system.row_scale(own) = in_row;
        system.column_scale(own) = in_column;
    }
}

// The first row from `step` on with the largest magnitude in that column.
HELPER i64 pivot_row(const System& system, i64 step) {
    float best = -1.0f;
    i64 chosen = step;
    EACH_IN_ROW(below, system.size - step) {
        const float magnitude = fabsf(system(step + below, step));
        if (magnitude > best) {
            best = magnitude;
            chosen = step + below;
        }
    }
    const float top = over_block<Max>(best);
    return over_block<Min>(best == top ? chosen : MAX_INDEX);
}

// Clears one column except for its pivot. Returns whether the pivot was large enough.
HELPER bool eliminate_column(const System& system, i64 step) {
    const i64 chosen = pivot_row(system, step);
    const float pivot = system(chosen, step);
    const float scale = Min::of(system.column_scale(step), system.row_scale(chosen));
    __syncthreads();
    EACH_IN_ROW(column, system.width + 1) {
        const float moved = system(chosen, column);
        system(chosen, column) = system(step, column);
        system(step, column) = column < system.width ? moved * (1.0f / pivot) : moved;
    }
    __syncthreads();
    EACH_IN_ROW(row, system.size) system.factor(row) = system(row, step);
    __syncthreads();
    const i64 live = system.width - step - 1;
    EACH_IN_ROW(cell, system.size * live) {
        const i64 row = cell / live, column = step + 1 + cell % live;
        if (row != step) system(row, column) = fmaf(system(step, column), -system.factor(row), system(row, column));
    }
    __syncthreads();
    return !(Min::of(scale, MAX_FLOAT) * NEGLIGIBLE >= fabsf(pivot));
}

// With `inverts`, the right-hand sides are the identity, and `right` is not read.
KERNEL dltop_eliminate(float* output, float* workspace, const float* matrices, const float* right, i64 inverts,
                       i64 count, i64 size, i64 columns, Fault* fault, i64 check) {
    EACH_ROW(which, count) {
        const System system = {workspace + which * size * (size + columns + 3), size, size + columns};
        EACH_IN_ROW(cell, size * size) system(cell / size, cell % size) = matrices[which * size * size + cell];
        EACH_IN_ROW(cell, size * columns) {
            const i64 row = cell / columns, column = cell % columns;
            system(row, size + column) = inverts ? (row == column ? 1.0f : 0.0f) : right[which * size * columns + cell];
        }
        __syncthreads();
        measure(system);
        __syncthreads();
        bool is_regular = true;
        for (i64 step = 0; step < size; ++step) is_regular &= eliminate_column(system, step);
        if (!is_regular && threadIdx.x == 0) note_fault(fault, check, which, count);
        EACH_IN_ROW(cell, size * columns)
            output[which * size * columns + cell] = is_regular ? system(cell / columns, size + cell % columns) : NOT_A_NUMBER;
    }
}
