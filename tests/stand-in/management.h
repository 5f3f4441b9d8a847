// NVML, and the bus id by which a client finds the driver's device in it. The stand-in that includes
// this gives CAPACITY, `allocated` and `busy_percent`.

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <atomic>

constexpr unsigned BUS = 0x3b, IDLE_MILLIWATTS = 50000, MOST_MILLIWATTS = 300000;

static std::atomic<int> nvml_users;
static char nvml_device;

CUresult cuDeviceGetPCIBusId(char* id, int length, CUdevice device) {
    REQUIRE(length >= 13, "a bus id needs 13 bytes, not %d", length);
    return device ? CUDA_ERROR_INVALID_DEVICE : (snprintf(id, length, "0000:%02X:00.0", BUS), CUDA_SUCCESS);
}

#define NVML_CALL REQUIRE(nvml_users > 0, "%s while NVML is not initialised", __func__)

#define READING(device)                                                                     \
    NVML_CALL;                                                                              \
    REQUIRE(device == (nvmlDevice_t)&nvml_device, "%s of a device that is none", __func__); \
    if (gpu_is("broken")) return NVML_ERROR_NOT_SUPPORTED

template <class T, class U> static nvmlReturn_t tell(T* place, U value) { return give(place, value), NVML_SUCCESS; }

extern "C" {

nvmlReturn_t nvmlInit_v2() { return ++nvml_users, NVML_SUCCESS; }
nvmlReturn_t nvmlInit() { return nvmlInit_v2(); }
nvmlReturn_t nvmlInitWithFlags(unsigned) { return nvmlInit_v2(); }
// One call too many would end NVML for torch as well.
nvmlReturn_t nvmlShutdown() { return NVML_CALL, --nvml_users, NVML_SUCCESS; }
const char* nvmlErrorString(nvmlReturn_t) { return "an error of the stand-in's"; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) { return NVML_CALL, tell(count, 1); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
    return NVML_CALL, index ? NVML_ERROR_INVALID_ARGUMENT : tell(device, &nvml_device);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* id, nvmlDevice_t* device) {
    NVML_CALL;
    unsigned domain, bus, slot;
    if (sscanf(id, "%x:%x:%x", &domain, &bus, &slot) != 3) return NVML_ERROR_INVALID_ARGUMENT;
    return domain == 0 && bus == BUS && slot == 0 ? tell(device, &nvml_device) : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t, char* uuid, unsigned length) {
    return NVML_CALL, snprintf(uuid, length, "GPU-00000000-0000-0000-0000-000000000000"), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* rates) {
    READING(device);
    const unsigned busy = busy_percent();
    return tell(rates, nvmlUtilization_t{busy, busy / 2});
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
    READING(device);
    const size_t used = allocated;
    return tell(memory, nvmlMemory_t{CAPACITY, CAPACITY - used, used});
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
    READING(device);
    REQUIRE(memory->version == nvmlMemory_v2, "nvmlMemory_v2_t with the version %#x", memory->version);
    const size_t used = allocated;
    return tell(memory, nvmlMemory_v2_t{memory->version, CAPACITY, 0, CAPACITY - used, used});
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned* milliwatts) {
    READING(device);
    return tell(milliwatts, IDLE_MILLIWATTS + (MOST_MILLIWATTS - IDLE_MILLIWATTS) / 100 * busy_percent());
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned* milliwatts) {
    READING(device);
    return tell(milliwatts, MOST_MILLIWATTS);
}

// Being idle is among the reasons, so a mask that is not 0 need not mean a slow GPU.
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long* reasons) {
    READING(device);
    return tell(reasons, gpu_is("throttled") ? nvmlClocksEventReasonSwPowerCap : busy_percent() ? 0 : nvmlClocksEventReasonGpuIdle);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long* reasons) {
    return nvmlDeviceGetCurrentClocksEventReasons(device, reasons);
}

// Torch's allocator needs these to be there, and asks for the processes when it is out of memory.
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t, unsigned* count, nvmlProcessInfo_v1_t*) { return tell(count, 0); }
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t, unsigned* count, nvmlProcessInfo_t*) { return tell(count, 0); }
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t, unsigned, nvmlIntNvLinkDeviceType_t*) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t, unsigned, nvmlPciInfo_t*) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* version) { return tell(version, CUDA_VERSION); }
}
