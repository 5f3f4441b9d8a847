// What all of CUPTI shares: its clock, its one subscriber, and what a callback may call.

static std::mutex& tracing = *new std::mutex;

// CUPTI may hold its own locks during a callback.
static thread_local enum { NO_CALLBACK, API_CALLBACK, BUFFER_CALLBACK } inside;

#define CUPTI_CALL REQUIRE(inside != BUFFER_CALLBACK, "%s inside a buffer callback", __func__)

struct CUpti_Subscriber_st {
    CUpti_CallbackFunc callback;
    void* data;
    std::set<std::pair<CUpti_CallbackDomain, CUpti_CallbackId>> enabled;
};
static CUpti_SubscriberHandle subscriber;

// Clients are told apart by the library that holds their callbacks.
template <class F> static void* client_of(F* callback) {
    Dl_info place;
    return dladdr((void*)callback, &place) ? place.dli_fbase : nullptr;
}

static uint64_t real_time() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }
static std::atomic<CUpti_TimestampCallbackFunc> timestamp{real_time};

// One moment on both clocks.
struct Moment {
    Clock::time_point own;
    uint64_t stamp;
};

static Moment moment() {
    // A thread that is preempted between the readings would shift every record.
    for (auto allowed = std::chrono::nanoseconds(200);; allowed *= 2) {
        const Moment now{Clock::now(), timestamp.load()()};
        if (Clock::now() - now.own < allowed) return now;
    }
}

static Moment origin = moment();

// CUPTI interpolates, so a client's clock may count in any unit. Torch's counts cycles.
static long double stamps_per_nanosecond() {
    if (timestamp == real_time) return 1;
    const Moment now = moment();
    return (long double)(now.stamp - origin.stamp) / std::chrono::nanoseconds(now.own - origin.own).count();
}

CUptiResult cuptiGetTimestamp(uint64_t* now) { return CUPTI_CALL, *now = timestamp.load()(), CUPTI_SUCCESS; }
CUptiResult cuptiGetVersion(uint32_t* version) { return CUPTI_CALL, *version = CUPTI_API_VERSION, CUPTI_SUCCESS; }
CUptiResult cuptiGetResultString(CUptiResult, const char** text) { return *text = "an error of the stand-in's", CUPTI_SUCCESS; }
CUptiResult cuptiFinalize() { violation("cuptiFinalize can crash a thread that is inside CUDA"); }
