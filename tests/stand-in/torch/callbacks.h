// What CUPTI tells of a call of CUDA's: callbacks to the subscriber, and a record with its external ids.

// `run` lists the names in NVIDIA's headers, which end in a version, as in `cudaLaunchKernel_v7000`.
static const char* callback_name(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    static const struct { CUpti_CallbackDomain domain; CUpti_CallbackId id; const char* name; } all[] = {
#include "callback_names.h"
    };
    for (const auto& it : all)
        if (it.domain == domain && it.id == id) return it.name;
    return nullptr;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
    return CUPTI_CALL, (*name = callback_name(domain, id)) ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void* data) {
    CUPTI_CALL;
    Turn turn(tracing);
    if (subscriber || gpu_is("nsight")) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    note("cupti subscribe");
    return *handle = subscriber = new CUpti_Subscriber_st{callback, data}, CUPTI_SUCCESS;
}

#define SUBSCRIBER_CALL(handle) \
    CUPTI_CALL;                 \
    Turn turn(tracing);         \
    REQUIRE(handle && handle == subscriber, "%s without the subscription", __func__)

// The subscriber is never freed: a callback that has begun on another thread goes on.
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    SUBSCRIBER_CALL(handle);
    note("cupti unsubscribe");
    return subscriber = nullptr, CUPTI_SUCCESS;
}

static void switch_callback(bool enables, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    enables ? void(subscriber->enabled.insert({domain, id})) : void(subscriber->enabled.erase({domain, id}));
}

CUptiResult cuptiEnableCallback(uint32_t enables, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    SUBSCRIBER_CALL(handle);
    if (domain <= CUPTI_CB_DOMAIN_RUNTIME_API && !callback_name(domain, id)) return CUPTI_ERROR_INVALID_PARAMETER;
    return switch_callback(enables, domain, id), CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t enables, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
    SUBSCRIBER_CALL(handle);
    for (CUpti_CallbackId id = 1; id < CUPTI_DRIVER_TRACE_CBID_SIZE; ++id) switch_callback(enables, domain, id);
    return CUPTI_SUCCESS;
}

static thread_local std::vector<uint64_t> external_ids[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE];

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
    return CUPTI_CALL, external_ids[kind].push_back(id), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t* id) {
    CUPTI_CALL;
    if (external_ids[kind].empty()) return CUPTI_ERROR_QUEUE_EMPTY;
    if (id) *id = external_ids[kind].back();
    return external_ids[kind].pop_back(), CUPTI_SUCCESS;
}

#define OUTSIDE_CALLBACK(name) REQUIRE(inside == NO_CALLBACK, "%s inside a callback of CUPTI's", name)

// That of the thread's outermost call, or 0.
static thread_local uint32_t correlation;

// Lives as long as a call. The driver's call inside the runtime's shares its id, and leaves no record.
class Traced {
    const CUpti_CallbackDomain domain;
    const CUpti_CallbackId id;
    const bool is_outermost = !correlation;
    CUpti_CallbackData call;
    Clock::time_point start;
    uint64_t clients_word = 0;
    int result = 0;

    void call_back() {
        const CUpti_SubscriberHandle told = (Turn(tracing), subscriber && subscriber->enabled.count({domain, id}) ? subscriber : nullptr);
        if (told) inside = API_CALLBACK, told->callback(told->data, domain, id, &call), inside = NO_CALLBACK;
    }

    void record() {
        const auto kind = domain == CUPTI_CB_DOMAIN_RUNTIME_API ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER;
        if (!is_enabled[kind]) return;
        const Span span{start, Clock::now()};
        for (int of = 0; of < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE; ++of) {
            if (external_ids[of].empty()) continue;
            write_record(CUpti_ActivityExternalCorrelation{CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, CUpti_ExternalCorrelationKind(of),
                                                           external_ids[of].back(), correlation});
        }
        write_record(CUpti_ActivityAPI{kind, id, 0, 0, uint32_t(getpid()), uint32_t(pthread_self()), correlation}, span);
    }

public:
    Traced(CUpti_CallbackDomain domain, CUpti_CallbackId id, const char* name, const void* arguments, const char* kernel) : domain(domain), id(id) {
        OUTSIDE_CALLBACK(name);
        static std::atomic<uint32_t> last;
        if (is_outermost) correlation = ++last;
        call = {CUPTI_API_ENTER, name, arguments, nullptr, kernel, (CUcontext)&the_context, 1, &clients_word, correlation};
        call_back();
        start = Clock::now();
    }

    ~Traced() {
        if (is_outermost) record();
        call.callbackSite = CUPTI_API_EXIT, call.functionReturnValue = &result;
        call_back();
        if (is_outermost) correlation = 0;
    }
};

// Each traces the rest of its scope as the call `id`, with the name of its kernel and its arguments.
#define IN_RUNTIME(id, kernel, ...)                   \
    const id##_params runtime_arguments{__VA_ARGS__}; \
    Traced in_runtime(CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_##id, __func__, &runtime_arguments, kernel)

#define IN_DRIVER(id, kernel, ...)                   \
    const id##_params driver_arguments{__VA_ARGS__}; \
    Traced in_driver(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##id, #id, &driver_arguments, kernel)
