// Kernels, copies and fills: the time that they take, their records, and graphs of them.

constexpr auto BLOCK_TIME = std::chrono::microseconds(2);
// 10 GB/s, after a microsecond to begin.
static Clock::duration transfer_time(size_t bytes) { return std::chrono::nanoseconds(1000 + bytes / 10); }

// Where work runs. Its graph and node are 0 outside a replay.
struct Place {
    CUstream stream;
    uint32_t graph, node;
};

using Work = std::function<void(Place)>;

struct CUgraph_st {
    uint32_t id;
    std::vector<Work> nodes;
};

template <class F> static void submit(CUstream stream, F work) {
    const CUgraph graph = stream_of(stream).capture;
    if (!graph) return work(Place{stream});
    Turn turn(calls);
    graph->nodes.push_back(work);
}

template <class Record> static Span run(Record record, Place place, Clock::duration time) {
    record.contextId = 1, record.streamId = stream_of(place.stream).id, record.correlationId = correlation;
    record.graphId = place.graph, record.graphNodeId = uint64_t(place.graph) << 32 | place.node;
    if constexpr (std::is_same_v<Record, CUpti_ActivityMemcpy6>) record.runtimeCorrelationId = correlation;
    const Span span = occupy(place.stream, time);
    return write_record(record, span), span;
}

// The name must live for ever, as the records point at it.
static void launch(const char* name, dim3 grid, dim3 block, void** arguments, unsigned shared, CUstream stream) {
    REQUIRE(pushed == 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL, "the probe has not left the thread as it was");
    IN_DRIVER(cuLaunchKernel, name, (CUfunction)name, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream, arguments);
    const unsigned blocks = grid.x * grid.y * grid.z;
    note("launch %u", blocks);
    CUpti_ActivityKernel11 record{CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};
    record.name = name, record.registersPerThread = 32, record.dynamicSharedMemory = shared;
    record.gridX = grid.x, record.gridY = grid.y, record.gridZ = grid.z;
    record.blockX = block.x, record.blockY = block.y, record.blockZ = block.z;
    submit(stream, [=](Place place) { count_as_busy(run(record, place, BLOCK_TIME * blocks)); });
}

static void fill(void* target, uint8_t byte, size_t size, CUstream stream) {
    IN_DRIVER(cuMemsetD8Async, nullptr, (CUdeviceptr)target, byte, size, stream);
    CUpti_ActivityMemset4 record{CUPTI_ACTIVITY_KIND_MEMSET, byte, size};
    record.memoryKind = memory_kind(target);
    submit(stream, [=](Place place) { memset(behind(target), byte, size), run(record, place, transfer_time(size)); });
}

static void transfer(CUpti_ActivityMemcpyKind kind, void* target, const void* source, size_t size, CUstream stream, bool writes = true) {
    CUpti_ActivityMemcpy6 record{CUPTI_ACTIVITY_KIND_MEMCPY, uint8_t(kind), uint8_t(memory_kind(source)), uint8_t(memory_kind(target))};
    record.flags = CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC, record.bytes = size, record.copyCount = 1;
    submit(stream, [=](Place place) {
        const bool arrives_later = record.dstKind == CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
        if (writes && !arrives_later) memmove(behind(target), behind(source), size);
        const Clock::time_point end = run(record, place, transfer_time(size)).end;
        if (writes && arrives_later) start_download(end, target, source, size);
        if (record.dstKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE) std::this_thread::sleep_until(end);
    });
}

static void download(void* target, const void* source, size_t size, CUstream stream, bool writes = true) {
    IN_DRIVER(cuMemcpyDtoHAsync_v2, nullptr, target, (CUdeviceptr)source, size, stream);
    transfer(CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, target, source, size, stream, writes);
}

static void copy(void* target, const void* source, size_t size, CUstream stream) {
    if (is_on_device(source) && is_on_device(target)) {
        IN_DRIVER(cuMemcpyDtoDAsync_v2, nullptr, (CUdeviceptr)target, (CUdeviceptr)source, size, stream);
        transfer(CUPTI_ACTIVITY_MEMCPY_KIND_DTOD, target, source, size, stream);
    } else if (is_on_device(target)) {
        IN_DRIVER(cuMemcpyHtoDAsync_v2, nullptr, (CUdeviceptr)target, source, size, stream);
        transfer(CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, target, source, size, stream);
    } else if (is_on_device(source)) {
        download(target, source, size, stream);
    } else {
        memmove(target, source, size);
    }
}

// The nodes run in turn on the one stream, even those that were captured on several.
static void replay(CUgraph graph, CUstream stream) {
    IN_DRIVER(cuGraphLaunch, nullptr, (CUgraphExec)graph, stream);
    note("replay %zu", graph->nodes.size());
    for (uint32_t node = 0; node < graph->nodes.size(); ++node) graph->nodes[node]({stream, graph->id, node});
}
