// One library stands in for the driver, NVRTC, cuBLAS and NVML. It ends the process with a message at
// the first call that the real ones would refuse, or that could go wrong on a GPU.
//
//   STAND_IN_LOG=FILE    notes each launch, product, allocation and wait
//   STAND_IN_GPU=none    has no GPU
//   STAND_IN_GPU=plain   has no stream-ordered allocator
//   STAND_IN_GPU=future  is newer than NVRTC

#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <ctime>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "../checks.h"
#include "kernel.h"
#include "stream.h"
#include "memory.h"
#include "threads.h"
#include "modules.h"
#include "blas.h"

// Work runs on the host, and takes the device no time of its own.
static unsigned busy_percent() { return 0; }

#include "../management.h"
