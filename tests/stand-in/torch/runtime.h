// As much of CUDA's runtime as torch needs for tensors, elementwise ops, sums, streams and graphs.

template <class T, class U> static cudaError_t answer(T* place, U value) { return give(place, value), cudaSuccess; }

static cudaError_t wait_until(Clock::time_point time) { return std::this_thread::sleep_until(time), deliver(time), cudaSuccess; }
static cudaError_t query(Clock::time_point time) { return time <= Clock::now() ? wait_until(time) : cudaErrorNotReady; }

static cudaError_t wait_for_device() {
    Clock::time_point idle;
    {
        Turn turn(calls);
        for (const CUstream stream : streams) idle = std::max(idle, stream->busy_until);
    }
    return wait_until(idle);
}

// The mangled name of each stub's kernel.
static auto& kernel_names = *new std::map<const void*, const char*>;

static const char* name_of(const void* stub) {
    Turn turn(calls);
    const auto found = kernel_names.find(stub);
    return found == kernel_names.end() ? "_Z7unnamedv" : found->second;
}

extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int) { return answer(&is_active, true); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, answer(greatest, -1); }

// Where there is NVML, torch needs these to be found when it is out of memory. It copes with refusals.
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
    *function = (void*)+[] { return CUDA_ERROR_NOT_SUPPORTED; };
    return answer(result, cudaDriverEntryPointSuccess);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
    *device = {"Stand-in for a GPU"};
    device->major = 9, device->warpSize = 32, device->multiProcessorCount = 8, device->totalGlobalMem = CAPACITY;
    device->pciBusID = BUS;
    device->maxThreadsPerBlock = 1024, device->maxThreadsPerMultiProcessor = 2048;
    device->regsPerBlock = device->regsPerMultiprocessor = 65536;
    device->sharedMemPerBlock = device->sharedMemPerBlockOptin = 48 << 10, device->sharedMemPerMultiprocessor = 228 << 10;
    std::fill_n(device->maxGridSize, 3, 65535), std::fill_n(device->maxThreadsDim, 3, 1024);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    Traced in_runtime(CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020, __func__, nullptr, nullptr);
    Traced in_driver(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, "cuCtxSynchronize", nullptr, nullptr);
    return wait_for_device();
}

cudaError_t cudaMalloc(void** address, size_t size) {
    Turn turn(calls);
    is_active = true;
    if (size > CAPACITY - handed_out) return cudaErrorMemoryAllocation;
    *address = addresses + handed_out.fetch_add(size);
    return allocated += device_blocks[*address] = size, cudaSuccess;
}

cudaError_t cudaFree(void* address) { return Turn(calls), allocated -= std::exchange(device_blocks[address], 0), cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *total = CAPACITY, answer(free, CAPACITY - allocated); }
cudaError_t cudaHostRegister(void* address, size_t size, unsigned) { return Turn(calls), pinned_blocks[address] = size, cudaSuccess; }
cudaError_t cudaHostUnregister(void* address) { return wait_for_device(), Turn(calls), pinned_blocks.erase(address), cudaSuccess; }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return cudaHostRegister(*address = malloc(size), size, 0); }
cudaError_t cudaFreeHost(void* address) { return cudaHostUnregister(address), free(address), cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
    const bool is_pinned = memory_kind(address) == CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
    return *found = {is_on_device(address) ? cudaMemoryTypeDevice : is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered}, cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t size, cudaStream_t stream) {
    IN_RUNTIME(cudaMemsetAsync_v3020, nullptr, target, byte, size, stream);
    return fill(target, byte, size, stream), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    IN_RUNTIME(cudaMemcpyAsync_v3020, nullptr, target, source, size, kind, stream);
    return copy(target, source, size, stream), cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    Turn turn(calls);
    return answer(stream, streams.emplace_back(new CUstream_st{streams.back()->id + 1}));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    IN_RUNTIME(cudaStreamSynchronize_v3020, nullptr, stream);
    IN_DRIVER(cuStreamSynchronize, nullptr, stream);
    return wait_until(idle_time(stream));
}

// To wait for an event of a capture is to join that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Turn turn(calls);
    CUstream_st& own = stream_of(stream);
    if (event->capture && captures) own.capture = event->capture;
    if (!own.capture) own.busy_until = std::max(own.busy_until, event->time);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    IN_RUNTIME(cudaEventSynchronize_v3020, nullptr, event);
    IN_DRIVER(cuEventSynchronize, nullptr, event);
    return wait_until(event->time);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
    if (query(from->time) || query(to->time)) return cudaErrorNotReady;
    return answer(milliseconds, std::chrono::duration<double, std::milli>(to->time - from->time).count());
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(idle_time(stream)); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, new CUevent_st{}); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return *event = {idle_time(stream), stream_of(stream).capture}, cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->time); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*, int*) {
    Turn turn(calls);
    kernel_names[stub] = name;
}

// `<<<...>>>` puts its shape aside, and the kernel's stub takes it up again.
static thread_local struct { dim3 grid, block; size_t shared; cudaStream_t stream; } shape;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) { return shape = {grid, block, shared, stream}, 0; }

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    return *grid = shape.grid, *block = shape.block, *shared = shape.shared, answer(stream, shape.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return answer(kernel, stub); }

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
    const char* name = name_of(stub);
    IN_RUNTIME(cudaLaunchKernel_v7000, name, stub, grid, block, arguments, shared, stream);
    return launch(name, grid, block, arguments, shared, stream), cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) { return answer(status, !!stream_of(stream).capture); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    static std::atomic<uint32_t> graphs;
    return ++captures, answer(&stream->capture, new CUgraph_st{++graphs});
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    Turn turn(calls);
    *graph = stream->capture;
    for (const CUstream joined : streams)
        if (joined->capture == *graph) joined->capture = nullptr;
    return --captures, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    const CUgraph capture = stream_of(stream).capture;
    if (id && capture) *id = capture->id;
    if (graph) *graph = capture;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t built, cudaStream_t stream) {
    IN_RUNTIME(cudaGraphLaunch_v10000, nullptr, built, stream);
    return replay((CUgraph)built, stream), cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) { return answer(count, graph->nodes.size()); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* built, cudaGraph_t graph, unsigned long long) { return answer(built, graph); }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
}
