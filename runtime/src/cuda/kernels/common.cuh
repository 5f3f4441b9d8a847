// What every kernel starts with. Nothing is included, so NVRTC needs no toolkit beside it.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned char u8;

#define KERNEL extern "C" __global__ void
#define HELPER static __device__ __forceinline__

constexpr int WARP = 32;
constexpr int THREADS = 256;  // The maximum in a block.
constexpr int MAX_AXES = 8;
constexpr i64 MAX_INDEX = 0x7fffffffffffffffLL;

#define NEGATIVE_INFINITY __int_as_float(0xff800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)

// A launch may have fewer blocks than there is work for, so each of these loops.
#define EACH_ELEMENT(i, count) \
    for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (i64)blockDim.x)
#define EACH_ROW(row, rows) for (i64 row = blockIdx.x; row < (rows); row += gridDim.x)
#define EACH_IN_ROW(at, length) for (i64 at = threadIdx.x; at < (length); at += blockDim.x)

// N layouts of one shape, with the innermost axis first.
template <int N> struct Walk {
    i64 elements, rank;
    i64 lengths[MAX_AXES];
    i64 strides[N][MAX_AXES];
};

// Finds the i-th element of the walk in each layout.
template <int N> HELPER void locate(const Walk<N>& walk, u64 i, i64 (&at)[N]) {
    for (int each = 0; each < N; ++each) at[each] = 0;
    const int last = walk.rank - 1;
#pragma unroll 1
    for (int axis = 0; axis < last; ++axis) {
        const u64 length = walk.lengths[axis], rest = i / length;
        for (int each = 0; each < N; ++each) at[each] += (i - rest * length) * walk.strides[each][axis];
        i = rest;
    }
    for (int each = 0; each < N; ++each) at[each] += i * walk.strides[each][last];
}

// Where a row starts in memory that lies as [outer, length, inner].
HELPER i64 row_start(i64 row, i64 length, i64 inner) { return row / inner * length * inner + row % inner; }

// The first bad input that a kernel met, for the host to read later.
struct Fault {
    u64 check;
    i64 value, limit;
};

HELPER void note_fault(Fault* fault, i64 check, i64 value, i64 limit) {
    if (atomicCAS(&fault->check, 0ULL, (u64)check) == 0) {
        fault->value = value;
        fault->limit = limit;
    }
}

HELPER bool is_within(i64 value, i64 limit, Fault* fault, i64 check) {
    if ((u64)value >= (u64)limit) note_fault(fault, check, value, limit);
    return (u64)value < (u64)limit;
}

struct Sum {
    template <class T> HELPER T of(T a, T b) { return a + b; }
};
struct Max {
    template <class T> HELPER T of(T a, T b) { return b > a ? b : a; }
};
struct Min {
    template <class T> HELPER T of(T a, T b) { return b < a ? b : a; }
};

// Combines one value from each thread of a block of whole warps, and returns the result to all.
// Every thread must call it, and none may give Max or Min a NaN.
template <class Way, class T> HELPER T over_block(T value) {
    __shared__ T of_warp[THREADS / WARP];
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = Way::of(value, __shfl_xor_sync(0xffffffff, value, distance));
    if (blockDim.x == WARP) return value;
    __syncthreads();  // The last call's values have been read.
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; ++warp) value = Way::of(value, of_warp[warp]);
    return value;
}
