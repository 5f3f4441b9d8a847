// CUPTI's activity records, and the buffers that a client lends for them.

struct Buffer {
    pid_t thread;
    uint8_t* bytes;
    size_t size, most_records, used, records;
    bool is_full;
    Clock::time_point device_done;
    // Each record's `start`, which its `end` follows. They stay 0 until the buffer goes back.
    struct Times { uint8_t* place; Span span; bool is_on_device; };
    std::vector<Times> times;
};

static auto& buffers = *new std::list<Buffer>;
// Held while buffers go back, so that a flush outlasts the worker's callbacks.
static std::mutex& returning = *new std::mutex;
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc return_buffer;
static std::atomic<bool> is_enabled[CUPTI_ACTIVITY_KIND_COUNT], has_buffer_per_thread{true};
static std::atomic<size_t> dropped;

static bool is_recording() { return std::count(std::begin(is_enabled), std::end(is_enabled), true); }

static size_t size_of(CUpti_ActivityKind kind) {
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(CUpti_ActivityKernel11);
    case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(CUpti_ActivityMemcpy6);
    case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(CUpti_ActivityMemset4);
    case CUPTI_ACTIVITY_KIND_RUNTIME:
    case CUPTI_ACTIVITY_KIND_DRIVER: return sizeof(CUpti_ActivityAPI);
    case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION: return sizeof(CUpti_ActivityExternalCorrelation);
    default: violation("a buffer holds a record of kind %d, which was never written", kind);
    }
}

static void write_times(const Buffer& buffer) {
    const long double rate = stamps_per_nanosecond();
    const auto stamp = [&](Clock::time_point time) { return uint64_t(origin.stamp + rate * std::chrono::nanoseconds(time - origin.own).count()); };
    for (const auto& [place, span, is_on_device] : buffer.times) {
        const uint64_t both[] = {stamp(span.start), stamp(span.end)};
        if (!is_on_device || has_come(span.end)) memcpy(place, both, sizeof both);
    }
}

static bool is_complete(const Buffer& buffer) { return buffer.device_done == Clock::time_point() || has_come(buffer.device_done); }

static void return_buffers(bool (*is_due)(const Buffer&)) {
    Turn whole(returning);
    std::list<Buffer> due;
    {
        Turn turn(tracing);
        // The newest go first, since the headers promise no order.
        for (auto it = buffers.begin(); it != buffers.end();)
            if (const auto buffer = it++; is_due(*buffer)) write_times(*buffer), due.splice(due.begin(), buffers, buffer);
    }
    const auto former = std::exchange(inside, BUFFER_CALLBACK);
    for (const Buffer& buffer : due) return_buffer(nullptr, 0, buffer.bytes, buffer.size, buffer.used);
    inside = former;
}

// CUPTI's own thread, which returns only full buffers.
static void start_worker() {
    static bool is_started;
    if (std::exchange(is_started, true)) return;
    std::thread([] {
        for (;; usleep(10000)) return_buffers([](const Buffer& it) { return it.is_full && is_complete(it); });
    }).detach();
}

static Buffer& buffer_for(size_t size) {
    static thread_local const pid_t own = gettid();
    const pid_t thread = has_buffer_per_thread ? own : 0;
    for (Buffer& open : buffers) {
        if (open.is_full || open.thread != thread) continue;
        if (open.used + size <= open.size && open.records != open.most_records) return open;
        open.is_full = true, start_worker();
    }
    REQUIRE(request_buffer, "records are enabled, and nobody gives buffers");
    Buffer fresh{thread, nullptr, 0, SIZE_MAX};
    const auto former = std::exchange(inside, BUFFER_CALLBACK);
    request_buffer(&fresh.bytes, &fresh.size, &fresh.most_records);
    inside = former;
    REQUIRE(fresh.bytes, "a refused buffer can crash CUPTI before its version 27");
    REQUIRE((uintptr_t)fresh.bytes % ACTIVITY_RECORD_ALIGNMENT == 0, "the buffer at %p is misaligned", fresh.bytes);
    REQUIRE(fresh.size >= size, "a buffer of %zu bytes holds no record", fresh.size);
    REQUIRE(fresh.most_records != SIZE_MAX, "a buffer's maxNumRecords is left unset");
    for (const Buffer& other : buffers) REQUIRE(other.bytes != fresh.bytes, "a buffer is lent twice");
    if (!fresh.most_records) fresh.most_records = SIZE_MAX;
    return buffers.emplace_back(std::move(fresh));
}

template <class Record> static void write_record(const Record& record, Span span = {}) {
    constexpr bool has_times = !std::is_same_v<Record, CUpti_ActivityExternalCorrelation>;
    constexpr bool is_on_device = has_times && !std::is_same_v<Record, CUpti_ActivityAPI>;
    Turn turn(tracing);
    if (!is_enabled[record.kind]) return;
    static size_t offered;
    if (is_on_device && gpu_is("dropping") && ++offered % 10 == 0) return void(++dropped);
    Buffer& buffer = buffer_for(sizeof record);
    uint8_t* place = (uint8_t*)memcpy(buffer.bytes + buffer.used, &record, sizeof record);
    buffer.used += sizeof record, ++buffer.records;
    if constexpr (has_times) buffer.times.push_back({place + offsetof(Record, start), span, is_on_device});
    if (is_on_device) buffer.device_done = std::max(buffer.device_done, span.end);
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
    CUPTI_CALL;
    REQUIRE(request && complete, "buffer callbacks cannot be taken back with null");
    // The loader's lock is not taken under CUPTI's, since a library may launch as it is loaded.
    const CUpti_SubscriberHandle held = (Turn(tracing), subscriber);
    REQUIRE(!held || client_of(held->callback) == client_of(complete), "a client takes the records while another is subscribed");
    Turn whole(returning), turn(tracing);
    REQUIRE(complete == return_buffer || buffers.empty(), "a client would be given %zu buffers of another's", buffers.size());
    REQUIRE(complete == return_buffer || !return_buffer || !is_recording(), "a client takes the records while another has kinds enabled");
    return request_buffer = request, return_buffer = complete, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
    CUPTI_CALL;
    REQUIRE(clock, "a clock cannot be taken back with null");
    Turn turn(tracing);
    if (clock == timestamp) return CUPTI_SUCCESS;
    REQUIRE(!is_recording() && buffers.empty(), "the clock changes while records are made or are still out");
    return timestamp = clock, origin = moment(), CUPTI_SUCCESS;
}

static CUptiResult switch_kind(CUpti_ActivityKind kind, bool enables) {
    if (kind == CUPTI_ACTIVITY_KIND_INVALID || kind >= CUPTI_ACTIVITY_KIND_COUNT) return CUPTI_ERROR_INVALID_KIND;
    note("cupti %s %d", enables ? "enable" : "disable", kind);
    Turn turn(tracing);
    return is_enabled[kind] = enables, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    REQUIRE(kind != CUPTI_ACTIVITY_KIND_KERNEL, "CUPTI_ACTIVITY_KIND_KERNEL runs kernels one at a time");
    return CUPTI_CALL, switch_kind(kind, true);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return CUPTI_CALL, switch_kind(kind, false); }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    CUPTI_CALL;
    REQUIRE(return_buffer, "a flush before buffer callbacks are registered");
    REQUIRE(flag == 0 || flag == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED, "a flush with the flag %u", flag);
    return return_buffers(flag ? [](const Buffer&) { return true; } : is_complete), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
    if (!buffer) return CUPTI_ERROR_INVALID_PARAMETER;
    uint8_t* last = (uint8_t*)*record;
    REQUIRE(!last || (last >= buffer && last < buffer + used), "the last record is not of this buffer");
    uint8_t* next = last ? last + size_of((*record)->kind) : buffer;
    return next < buffer + used ? *record = (CUpti_Activity*)next, CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

// All buffers are global, so no context has dropped any.
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t, size_t* count) {
    return *count = context ? 0 : dropped.exchange(0), CUPTI_SUCCESS;
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t*, void* value) {
    if (attribute == CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER) has_buffer_per_thread = *(uint8_t*)value;
    return CUPTI_CALL, CUPTI_SUCCESS;
}

// Torch's profiler uses these only for calls that leave no record here.
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId, uint8_t enables) { return enables ? CUPTI_ERROR_NOT_SUPPORTED : CUPTI_SUCCESS; }
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t enables) { return enables ? CUPTI_ERROR_NOT_SUPPORTED : CUPTI_SUCCESS; }
CUptiResult cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t) { return CUPTI_SUCCESS; }
