// Stands in for CUDA's runtime under a real PyTorch, and for the driver, CUPTI and NVML under the
// probe and torch's profiler. So torch's own allocator, streams, graphs and autograd threads run. A
// kernel only takes time, in proportion to its blocks, and computes nothing. The host faults on the
// device's addresses. Each process has a device of its own.
//
//   STAND_IN_LOG=FILE       notes each launch, what the probe records and copies, and CUPTI's set-up
//   STAND_IN_GPU=broken     refuses the probe's timed events and NVML's readings, and the probe's copies write nothing
//   STAND_IN_GPU=stuck      never reaches an event of the probe's, nor completes a record of the device's
//   STAND_IN_GPU=nsight     has given CUPTI's one subscription to another tool
//   STAND_IN_GPU=dropping   drops every tenth record of the device's
//   STAND_IN_GPU=throttled  is at its power cap
//
// Faults combine, as in `nsight,broken`. Between `stand_in_hold(1)` and `stand_in_hold(0)` it is
// stuck too, like a stream in a receive.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../checks.h"
#include "streams.h"
#include "memory.h"
#include "clients.h"
#include "activity.h"
#include "callbacks.h"
#include "work.h"
#include "driver.h"
#include "../management.h"
#include "runtime.h"
