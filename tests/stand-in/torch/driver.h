// The driver, which only the probe calls, but for launches. It ends the process at a call that could harm a program.

// Starts a call that needs a context, and that would spoil a capture in any mode but the relaxed one.
#define CALL                                                                                           \
    OUTSIDE_CALLBACK(__func__);                                                                        \
    REQUIRE(pushed == 1, "%s with %d contexts pushed", __func__, pushed);                              \
    REQUIRE(!captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "%s spoils a capture", __func__)

#define OUTSIDE_CAPTURE(stream) \
    CALL;                       \
    REQUIRE(!stream_of(stream).capture, "%s on a stream that is being captured", __func__)

// Torch has started the driver, so only the runtime asks for this, and it needs the other stand-in.
CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return ordinal ? CUDA_ERROR_INVALID_DEVICE : give(device, 0); }
CUresult cuCtxGetDevice(CUdevice* device) { return is_active ? give(device, 0) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) { return *flags = 0, give(active, is_active); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    REQUIRE(is_active, "a context is made that the program does not have");
    return give(context, &the_context);
}

CUresult cuCtxPushCurrent(CUcontext context) { return context == (CUcontext)&the_context ? give(&pushed, pushed + 1) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxPopCurrent(CUcontext* context) { return --pushed, give(context, &the_context); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    const int former = capture_mode;
    capture_mode = *mode;
    return give(mode, former);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    CALL;
    return give(status, stream_of(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamQuery(CUstream stream) {
    OUTSIDE_CAPTURE(stream);
    return has_come(idle_time(stream)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    OUTSIDE_CAPTURE(stream);
    const Clock::time_point idle = idle_time(stream);
    REQUIRE(has_come(idle), "a wait with no end could hang the program");
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    CALL;
    return flags & CU_EVENT_DISABLE_TIMING ? CUDA_ERROR_INVALID_VALUE : give(event, new CUevent_st{});
}

CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    OUTSIDE_CAPTURE(stream);
    note("event");
    return give(&event->time, idle_time(stream));
}

CUresult cuEventQuery(CUevent event) {
    CALL;
    return has_come(event->time) ? deliver(event->time), CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent from, CUevent to) {
    if (gpu_is("broken")) return CUDA_ERROR_UNKNOWN;
    if (cuEventQuery(from) || cuEventQuery(to)) return CUDA_ERROR_NOT_READY;
    return give(milliseconds, std::chrono::duration<double, std::milli>(to->time - from->time).count());
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    const bool is_known = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && is_on_device((void*)address);
    return is_known ? give((unsigned*)value, CU_MEMORYTYPE_DEVICE) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
    OUTSIDE_CAPTURE(stream);
    REQUIRE(is_on_device((char*)source) && is_on_device((char*)source + size - 1), "a copy from outside the device");
    note("copy %zu", size);
    return download(target, (void*)source, size, stream, !gpu_is("broken")), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
    CALL;
    Turn turn(calls);
    return pinned_blocks[*address = malloc(size)] = size, CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
    OUTSIDE_CAPTURE(stream);
    const CUDA_MEMCPY2D rows = *copy;
    const char* source = (const char*)rows.srcDevice;
    REQUIRE(rows.srcMemoryType == CU_MEMORYTYPE_DEVICE && is_on_device(source), "a copy from outside the device");
    REQUIRE(is_on_device(source + (rows.Height - 1) * rows.srcPitch + rows.WidthInBytes - 1), "a copy from outside the device");
    REQUIRE(rows.dstMemoryType == CU_MEMORYTYPE_HOST && memory_kind(rows.dstHost) == CUPTI_ACTIVITY_MEMORY_KIND_PINNED, "a copy to pageable memory stalls");
    REQUIRE(rows.WidthInBytes <= std::min(rows.srcPitch, rows.dstPitch), "rows overlap");
    note("rows %zu", rows.Height * rows.WidthInBytes);
    IN_DRIVER(cuMemcpy2DAsync_v2, nullptr, copy, stream);
    CUpti_ActivityMemcpy6 record{CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, CUPTI_ACTIVITY_MEMORY_KIND_PINNED};
    record.flags = CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC, record.bytes = rows.Height * rows.WidthInBytes, record.copyCount = 1;
    submit(stream, [=](Place place) {
        const Clock::time_point end = run(record, place, transfer_time(record.bytes)).end;
        for (size_t row = 0; row < rows.Height; ++row)
            start_download(end, (char*)rows.dstHost + row * rows.dstPitch, source + row * rows.srcPitch, rows.WidthInBytes);
    });
    return CUDA_SUCCESS;
}

// As Triton and NCCL launch, without the runtime. The function is a C string, which names the kernel.
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void** arguments, void**) {
    static auto& names = *new std::set<std::string>;
    const char* name = (Turn(calls), names.insert((const char*)function).first->c_str());
    return launch(name, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, arguments, shared, stream), CUDA_SUCCESS;
}
