//! The driver that torch has loaded. The probe never loads it, starts it, or makes a context.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dltop_trace::measure::Runs;
use dltop_trace::spans::{self, Stream as _};

use super::{OF_TORCH_CUDA, checked};
use crate::sys::library::Library;
use crate::sys::{Failure, Storage};

// From `cuda.h`.
const NOT_READY: c_int = 600;
const CAPTURE_IMPLICIT: c_int = 906;
const CAPTURE_MODE_RELAXED: c_int = 2;
const POINTER_MEMORY_TYPE: c_int = 2;
const MEMORY_TYPE_HOST: c_int = 1;
const MEMORY_TYPE_DEVICE: c_int = 2;
const HOST_ALLOC_PORTABLE: u32 = 1;

/// `aoti_torch_get_current_cuda_stream`, which is a stable function and catches its exceptions.
type CurrentStream = unsafe extern "C" fn(i32, *mut usize) -> i32;

static CURRENT_STREAM: OnceLock<CurrentStream> = OnceLock::new();
static DRIVER: OnceLock<Result<Driver, Failure>> = OnceLock::new();
/// Set before [`DRIVER`] is, so a child never waits for a thread that was setting that at the fork.
static HAS_SOUGHT_DRIVER: AtomicBool = AtomicBool::new(false);
static IS_INHERITED: AtomicBool = AtomicBool::new(false);
/// The primary context of each device that torch has been seen to use.
static CONTEXTS: [AtomicUsize; 128] = [const { AtomicUsize::new(0) }; 128];

functions! {
    Driver;
    device: c"cuDeviceGet" (*mut c_int, c_int);
    bus_id: c"cuDeviceGetPCIBusId" (*mut u8, c_int, c_int);
    context_state: c"cuDevicePrimaryCtxGetState" (c_int, *mut u32, *mut c_int);
    retain_context: c"cuDevicePrimaryCtxRetain" (*mut usize, c_int);
    current_device: c"cuCtxGetDevice" (*mut c_int);
    push_context: c"cuCtxPushCurrent_v2" (usize);
    pop_context: c"cuCtxPopCurrent_v2" (*mut usize);
    exchange_mode: c"cuThreadExchangeStreamCaptureMode" (*mut c_int);
    capture_status: c"cuStreamIsCapturing" (usize, *mut c_int);
    query_stream: c"cuStreamQuery" (usize);
    synchronize: c"cuStreamSynchronize" (usize);
    create_event: c"cuEventCreate" (*mut usize, u32);
    destroy_event: c"cuEventDestroy_v2" (usize);
    record_event: c"cuEventRecord" (usize, usize);
    query_event: c"cuEventQuery" (usize);
    elapsed: c"cuEventElapsedTime_v2" | c"cuEventElapsedTime" (*mut f32, usize, usize);
    pointer_attribute: c"cuPointerGetAttribute" (*mut c_int, c_int, usize);
    copy_to_host: c"cuMemcpyDtoHAsync_v2" (*mut u8, usize, usize, usize);
    allocate_pinned: c"cuMemHostAlloc" (*mut usize, usize, u32);
    copy_rows: c"cuMemcpy2DAsync_v2" (*const [usize; 16], usize);
}

/// Finds how to ask torch for its current stream. It calls neither the driver nor torch.
pub fn find_torch(folder: &str) {
    // SAFETY: that is its signature in torch's `aoti_torch/c/shim.h`.
    let find = |torch: Library| unsafe { torch.function(OF_TORCH_CUDA) };
    if let Ok(function) = Library::loaded(folder, "libtorch_cuda.so").and_then(find) {
        CURRENT_STREAM.get_or_init(|| function);
    }
}

pub fn has_torch() -> bool {
    CURRENT_STREAM.get().is_some()
}

/// Where a device that the program uses sits. NVML numbers devices otherwise, and knows them by this.
pub fn bus_id(index: u32) -> Result<String, Failure> {
    let driver = DRIVER.get().and_then(|it| it.as_ref().ok()).ok_or("no driver is loaded")?;
    let (mut device, mut text) = (0, [0; 32]);
    // SAFETY: they write one integer, and at most the length given. Neither needs a context.
    unsafe {
        checked("cuDeviceGet", (driver.device)(&mut device, index as c_int))?;
        checked(
            "cuDeviceGetPCIBusId",
            (driver.bus_id)(text.as_mut_ptr(), text.len() as c_int, device),
        )?;
    }
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}

/// A forked child cannot use the driver that its parent has used.
pub fn forget_the_parent() {
    IS_INHERITED.store(HAS_SOUGHT_DRIVER.load(Relaxed), Relaxed);
}

/// A stream, on a thread that is ready to use it. Dropping it leaves the thread as it was.
///
/// Meanwhile the thread's capture mode is relaxed. In the usual one, a mere question about an event
/// would spoil a graph that another thread is capturing.
pub struct Stream {
    driver: &'static Driver,
    id: StreamId,
    former_mode: Option<c_int>,
    /// The context is current on this thread alone.
    thread: PhantomData<*const ()>,
}

/// Tells a stream from the others.
#[derive(Clone, Copy, PartialEq)]
pub struct StreamId {
    pub device: i8,
    handle: usize,
}

/// An event that the probe has created. One that leaves this module is never destroyed.
#[derive(Clone, Copy)]
pub struct Event(usize);

/// Part of a live storage on a GPU.
pub struct Region<'a> {
    address: usize,
    length: usize,
    storage: PhantomData<Storage<'a>>,
}

/// Pinned main memory, which is never freed. A GPU fills it while the host goes on.
pub struct Pinned {
    address: usize,
    length: usize,
}

impl Pinned {
    /// These of its bytes. They are only right once the copy into them is known to be done.
    pub fn read(&self, span: Range<usize>) -> Option<Vec<u8>> {
        (span.start <= span.end && span.end <= self.length).then(|| {
            let mut bytes = vec![0; span.len()];
            // SAFETY: the span lies within memory that is never freed, and no reference into it is made.
            unsafe {
                bytes.as_mut_ptr().copy_from((self.address + span.start) as *const u8, span.len());
            };
            bytes
        })
    }
}

impl Stream {
    /// Torch's current stream on `device`, or on the current one for -1. It is `None` while the
    /// program has no context there. `has_tensor` says that it has a tensor there.
    pub fn current(device: i8, has_tensor: bool) -> Result<Option<Self>, Failure> {
        let current_stream = CURRENT_STREAM.get().ok_or("this torch does not tell its stream")?;
        let Some(mut stream) = Self::enter(device, has_tensor)? else { return Ok(None) };
        // SAFETY: it writes one handle. Torch has a context here, so this makes none.
        checked("torch's current stream", unsafe {
            current_stream(stream.id.device.into(), &mut stream.id.handle)
        })?;
        Ok(Some(stream))
    }

    /// The default stream, for questions about events.
    pub fn enter(device: i8, has_tensor: bool) -> Result<Option<Self>, Failure> {
        // An op may name a GPU on a machine that has none.
        if IS_INHERITED.load(Relaxed) || !has_tensor && DRIVER.get().is_none() {
            return Ok(None);
        }
        HAS_SOUGHT_DRIVER.store(true, Relaxed);
        let driver = DRIVER
            .get_or_init(|| Driver::find(&Library::loaded("", "libcuda.so.1")?))
            .as_ref()
            .map_err(Failure::clone)?;
        let Some((device, context)) = driver.context(device)? else { return Ok(None) };
        // SAFETY: the context is retained for good. The drop undoes both calls.
        checked("cuCtxPushCurrent", unsafe { (driver.push_context)(context) })?;
        let id = StreamId { device, handle: 0 };
        let mut stream = Self { driver, id, former_mode: None, thread: PhantomData };
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one integer.
        checked("cuThreadExchangeStreamCaptureMode", unsafe { (driver.exchange_mode)(&mut mode) })?;
        stream.former_mode = Some(mode);
        Ok(Some(stream))
    }

    pub fn id(&self) -> StreamId {
        self.id
    }

    /// Whether work that it is given would go into a graph, or spoil one. Nothing else may be done then.
    pub fn is_capturing(&self) -> Result<bool, Failure> {
        let mut status = 0;
        // SAFETY: it is torch's current stream, and so is alive. It writes one integer.
        match unsafe { (self.driver.capture_status)(self.id.handle, &mut status) } {
            CAPTURE_IMPLICIT => Ok(true),
            code => checked("cuStreamIsCapturing", code).map(|()| status != 0),
        }
    }

    /// Whether it has done all that it was given.
    pub fn is_idle(&self) -> Result<bool, Failure> {
        // SAFETY: it is torch's current stream, and so is alive.
        match unsafe { (self.driver.query_stream)(self.id.handle) } {
            NOT_READY => Ok(false),
            code => checked("cuStreamQuery", code).map(|()| true),
        }
    }

    /// Waits until it has done all that it was given, and fails if that takes over `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<(), Failure> {
        let (event, started) = (self.create_event()?, Instant::now());
        let waited = self.record(event).and_then(|()| {
            while !self.has_reached(event)? {
                if started.elapsed() > timeout {
                    return Err(format!("a stream was busy for over {timeout:?}"));
                }
                std::thread::sleep(started.elapsed() / 16);
            }
            Ok(())
        });
        // SAFETY: the event was made here, and is not used again. It may be pending.
        unsafe { (self.driver.destroy_event)(event.0) };
        waited
    }

    /// The address of these bytes of a storage, if the driver knows it as a GPU's own memory.
    pub fn locate<'a>(
        &self,
        storage: Storage<'a>,
        span: Range<usize>,
    ) -> Result<Region<'a>, Failure> {
        let address = storage.start_of(&span).ok_or("a tensor reaches outside its storage")?;
        let mut kind = 0;
        // SAFETY: it takes any address, and this attribute is one integer.
        let code =
            unsafe { (self.driver.pointer_attribute)(&mut kind, POINTER_MEMORY_TYPE, address) };
        if (code, kind) != (0, MEMORY_TYPE_DEVICE) {
            return Err("the driver does not know a tensor's address".into());
        }
        Ok(Region { address, length: span.len(), storage: PhantomData })
    }

    pub fn allocate_pinned(&self, length: usize) -> Result<Pinned, Failure> {
        let mut address = 0;
        // SAFETY: it writes one address.
        let code =
            unsafe { (self.driver.allocate_pinned)(&mut address, length, HOST_ALLOC_PORTABLE) };
        checked("cuMemHostAlloc", code).map(|()| Pinned { address, length })
    }

    /// Queues a copy of runs of a region's bytes, end to end, to `offset` in `target`. It does not wait.
    pub fn start_copy(
        &self,
        region: &Region<'_>,
        runs: Runs,
        target: &Pinned,
        offset: usize,
    ) -> Result<(), Failure> {
        let Runs { count, length, pitch } = runs;
        if runs.ranges().last().is_none_or(|last| last.end > region.length)
            || offset + count * length > target.length
        {
            return Err("a copy reaches outside its memory".into());
        }
        // The fields of `CUDA_MEMCPY2D`. Each side has x, y, a type, three kinds of address and a pitch.
        let source = [0, 0, MEMORY_TYPE_DEVICE as usize, 0, region.address, 0, pitch];
        let target = [0, 0, MEMORY_TYPE_HOST as usize, target.address + offset, 0, 0, length];
        let mut copy = [length; 16];
        copy[..14].copy_from_slice([source, target].as_flattened());
        copy[15] = count;
        // SAFETY: both sides have those bytes. Torch gives memory back to the driver only after its
        // streams' work, and the target is never freed.
        checked("cuMemcpy2DAsync", unsafe { (self.driver.copy_rows)(&copy, self.id.handle) })
    }

    /// Fills `bytes` from the start of a region, as far as both reach, and waits for that.
    pub fn copy(&self, region: &Region<'_>, bytes: &mut [u8]) -> Result<(), Failure> {
        let length = bytes.len().min(region.length);
        let Driver { copy_to_host, synchronize, .. } = self.driver;
        // SAFETY: the region is live memory of a device, and the driver is done with `bytes` after the wait.
        unsafe {
            checked(
                "cuMemcpyDtoHAsync",
                copy_to_host(bytes.as_mut_ptr(), region.address, length, self.id.handle),
            )?;
            checked("cuStreamSynchronize", synchronize(self.id.handle))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: each writes one value, and undoes what `enter` did on this thread.
        unsafe {
            if let Some(mode) = &mut self.former_mode {
                (self.driver.exchange_mode)(mode);
            }
            (self.driver.pop_context)(&mut 0);
        }
    }
}

impl Driver {
    /// A device's index and its primary context, if that is active.
    fn context(&self, index: i8) -> Result<Option<(i8, usize)>, Failure> {
        let mut ordinal = c_int::from(index);
        // SAFETY: it writes one integer, and fails on a thread that has no context.
        if index < 0 && unsafe { (self.current_device)(&mut ordinal) } != 0 {
            return Ok(None);
        }
        let known = CONTEXTS.get(ordinal as usize).ok_or("the device has no usual index")?;
        if known.load(Relaxed) == 0 {
            let (mut device, mut is_active, mut context) = (0, 0, 0);
            // SAFETY: each writes the values that it is pointed to. Only an active context is
            // retained, so none is made.
            unsafe {
                let is_there = (self.device)(&mut device, ordinal) == 0
                    && (self.context_state)(device, &mut 0, &mut is_active) == 0;
                if !is_there || is_active == 0 {
                    return Ok(None);
                }
                checked("cuDevicePrimaryCtxRetain", (self.retain_context)(&mut context, device))?;
            }
            known.store(context, Relaxed);
        }
        Ok(Some((ordinal as i8, known.load(Relaxed))))
    }
}

/// Every event comes from `create_event`, in the context that is now current.
impl spans::Stream for Stream {
    type Event = Event;
    type Error = Failure;

    fn create_event(&self) -> Result<Event, Failure> {
        let mut event = 0;
        // SAFETY: it writes one handle. With no flags, the event keeps time.
        checked("cuEventCreate", unsafe { (self.driver.create_event)(&mut event, 0) })
            .map(|()| Event(event))
    }

    fn record(&self, Event(event): Event) -> Result<(), Failure> {
        // SAFETY: the event and the stream are alive.
        checked("cuEventRecord", unsafe { (self.driver.record_event)(event, self.id.handle) })
    }

    fn has_reached(&self, Event(event): Event) -> Result<bool, Failure> {
        // SAFETY: the event is alive, and was not recorded during a capture.
        match unsafe { (self.driver.query_event)(event) } {
            NOT_READY => Ok(false),
            code => checked("cuEventQuery", code).map(|()| true),
        }
    }

    fn milliseconds(&self, Event(from): Event, Event(to): Event) -> Result<f32, Failure> {
        let mut milliseconds = f32::NAN;
        // SAFETY: both events are alive, and it writes one float.
        checked("cuEventElapsedTime", unsafe {
            (self.driver.elapsed)(&mut milliseconds, from, to)
        })?;
        if milliseconds.is_finite() { Ok(milliseconds) } else { Err("an event has no time".into()) }
    }
}
