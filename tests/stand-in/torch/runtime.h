// As much of CUDA's runtime as torch needs for tensors, elementwise ops, sums, streams and graphs.

template <class T, class U> static cudaError_t answer(T* place, U value) { return give(place, value), cudaSuccess; }

static cudaError_t wait_for(cudaStream_t stream) {
    const Clock::time_point idle = queue(stream);
    std::this_thread::sleep_until(idle);
    return deliver(idle), cudaSuccess;
}

extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int) { return answer(&is_active, true); }
cudaError_t cudaDeviceSynchronize() { return wait_for(nullptr); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, answer(greatest, -1); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
    *device = {"Stand-in for a GPU"};
    device->major = 9, device->warpSize = 32, device->multiProcessorCount = 8, device->totalGlobalMem = CAPACITY;
    device->maxThreadsPerBlock = 1024, device->maxThreadsPerMultiProcessor = 2048;
    std::fill_n(device->maxGridSize, 3, 65535), std::fill_n(device->maxThreadsDim, 3, 1024);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
    std::lock_guard<std::mutex> turn(calls);
    is_active = true;
    return size > CAPACITY - allocated ? cudaErrorMemoryAllocation : answer(address, addresses + (allocated += size) - size);
}

cudaError_t cudaFree(void*) { return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *total = CAPACITY, answer(free, CAPACITY - allocated); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return answer(address, malloc(size)); }
cudaError_t cudaFreeHost(void* address) { return free(address), cudaSuccess; }
cudaError_t cudaMemsetAsync(void* target, int byte, size_t size, cudaStream_t) { return memset(behind(target), byte, size), cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    if (is_on_device(source) && !is_on_device(target)) {
        const Clock::time_point time = queue(stream);
        std::lock_guard<std::mutex> turn(calls);
        downloads.push_back({time, target, {behind(source), behind(source) + size}});
        return memset(target, 0xff, size), cudaSuccess;
    }
    return memmove(behind(target), behind(source), size), cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return answer(stream, new CUstream_st); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, new CUevent_st); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

// `<<<...>>>` puts its shape aside, and the kernel's stub takes it up again.
static thread_local struct { dim3 grid, block; size_t shared; cudaStream_t stream; } shape;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) { return shape = {grid, block, shared, stream}, 0; }

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    return *grid = shape.grid, *block = shape.block, *shared = shape.shared, answer(stream, shape.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return answer(kernel, stub); }

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
    REQUIRE(pushed == 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL, "the probe has not left the thread as it was");
    note("launch %u", grid.x * grid.y * grid.z);
    return queue(stream, BLOCK_TIME * grid.x * grid.y * grid.z), cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) { return answer(status, stream_of(stream).is_capturing); }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) { return ++captures, answer(&stream->is_capturing, true); }

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    return --captures, stream->is_capturing = false, answer(graph, stream);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    if (id) *id = 1;
    if (graph) *graph = (cudaGraph_t)stream;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* built, cudaGraph_t graph, unsigned long long) { return answer(built, graph); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
}
