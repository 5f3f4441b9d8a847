// Streams and events. Work is given its times as it is queued, so no thread has to run it.

using Clock = std::chrono::steady_clock;
using Turn = std::lock_guard<std::mutex>;

// The shortest time over which NVML measures utilisation.
constexpr auto SAMPLE_PERIOD = std::chrono::microseconds(1000000 / 6);

struct Span {
    Clock::time_point start, end;
};

struct CUstream_st {
    uint32_t id;
    Clock::time_point busy_until;
    CUgraph capture;
};

struct CUevent_st {
    Clock::time_point time;
    CUgraph capture;
};

static std::mutex& calls = *new std::mutex;
static CUstream_st default_stream{7};
static auto& streams = *new std::vector<CUstream>{&default_stream};
static auto& recent_kernels = *new std::deque<Span>;
static std::atomic<int> captures;
static bool is_active;
static char the_context;
static thread_local int pushed, capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUstream_st& stream_of(CUstream stream) { return stream && stream != CU_STREAM_LEGACY ? *stream : default_stream; }

// When the stream will do `work`, after all that it has.
static Span occupy(CUstream stream, Clock::duration work) {
    Turn turn(calls);
    Clock::time_point& until = stream_of(stream).busy_until;
    const Clock::time_point start = std::max(until, Clock::now());
    return {start, until = start + work};
}

static Clock::time_point idle_time(CUstream stream) { return occupy(stream, {}).end; }

static std::atomic<bool> is_held;
extern "C" void stand_in_hold(int holds) { is_held = holds; }
static bool has_come(Clock::time_point time) { return time <= Clock::now() && !is_held && !gpu_is("stuck"); }

static void count_as_busy(Span kernel) {
    Turn turn(calls);
    recent_kernels.push_back(kernel);
    while (!recent_kernels.empty() && recent_kernels.front().end < Clock::now() - SAMPLE_PERIOD) recent_kernels.pop_front();
}

// For how much of the last period any kernel ran. Copies do not count.
static unsigned busy_percent() {
    Turn turn(calls);
    std::sort(recent_kernels.begin(), recent_kernels.end(), [](Span a, Span b) { return a.start < b.start; });
    const Clock::time_point now = Clock::now();
    Clock::time_point counted = now - SAMPLE_PERIOD;
    Clock::duration busy{};
    for (const Span kernel : recent_kernels) {
        const Clock::time_point start = std::max(kernel.start, counted), end = std::min(kernel.end, now);
        if (start < end) busy += end - start, counted = end;
    }
    return 100 * busy / SAMPLE_PERIOD;
}
