//! CUPTI, which reports each kernel with its name and its times.
//!
//! A launch's callback has the same correlation id as its kernels' records, and runs on the thread
//! that launches. So no API record is needed, and a launch outside any op still gets its line.
//! CUPTI keeps its own clock, since a client after this one would inherit ours.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;
use std::{panic, ptr};

pub use super::activity::{Activity, Work};
use super::{activity, checked};
use crate::sys::Failure;
use crate::sys::library::Library;
use crate::sys::library::wrap::{self, FUNCTIONS, Originals, Wrapper};

/// The driver's API and the runtime's.
const DOMAINS: [u32; 2] = [1, 2];
const MAX_CALLBACK_ID: u32 = 1500;
/// The calls that give a device work have one of these in their names.
const LAUNCHING: [&str; 5] =
    ["LaunchKernel", "LaunchCooperativeKernel", "GraphLaunch", "Memcpy", "Memset"];
const MULTIPLE_SUBSCRIBERS: c_int = 39;
const FLUSH_FORCED: u32 = 1;
/// A buffer comes back only when all its kernels have run, so a busy device needs small ones.
const BUFFER_WORDS: usize = 1 << 15;

static API: OnceLock<Result<Api, Failure>> = OnceLock::new();
static BUFFERS_OUT: AtomicUsize = AtomicUsize::new(0);

/// The start of `CUpti_CallbackData`.
#[repr(C)]
struct CallbackData {
    is_exit: u32,
    function: *const c_char,
    unused: [usize; 6],
    correlation: u32,
}

type Callback = unsafe extern "C" fn(usize, u32, u32, *const CallbackData);
type Requested = unsafe extern "C" fn(*mut *mut u64, *mut usize, *mut usize);
type Completed = unsafe extern "C" fn(usize, u32, *mut u64, usize, usize);

functions! {
    Api;
    subscribe: c"cuptiSubscribe" (*mut usize, Callback, usize);
    unsubscribe: c"cuptiUnsubscribe" (usize);
    callback_name: c"cuptiGetCallbackName" (u32, u32, *mut *const c_char);
    enable_callback: c"cuptiEnableCallback" (u32, usize, u32, u32);
    register: c"cuptiActivityRegisterCallbacks" (Requested, Completed);
    enable: c"cuptiActivityEnable" (u32);
    disable: c"cuptiActivityDisable" (u32);
    flush: c"cuptiActivityFlushAll" (u32);
    next_record: c"cuptiActivityGetNextRecord" (*mut u64, usize, *mut *const u8);
    dropped: c"cuptiActivityGetNumDroppedRecords" (usize, u32, *mut usize);
    timestamp: c"cuptiGetTimestamp" (*mut u64);
}

/// CUPTI may hold locks of its own around the first three, which must not call it or CUDA.
pub trait Client {
    /// This thread begins a call that launches work.
    fn launching(correlation: u32, is_replay: bool);
    /// That call returns.
    fn launched(correlation: u32);
    fn ran(activities: Vec<Activity>);
    /// Torch's profiler is about to use CUPTI.
    fn make_way();
}

struct Kineto<C>(PhantomData<C>);

impl<C: Client> Wrapper for Kineto<C> {
    const NAMES: [&'static CStr; FUNCTIONS] = [
        c"cuptiActivityRegisterCallbacks",
        c"cuptiActivityRegisterTimestampCallback",
        c"cuptiActivitySetAttribute",
        c"cuptiActivityEnable",
        c"cuptiSubscribe",
    ];
    type Begun = ();

    fn originals() -> &'static Originals {
        static ORIGINALS: Originals = [const { AtomicUsize::new(0) }; FUNCTIONS];
        &ORIGINALS
    }

    fn before(_: usize) -> Option<()> {
        C::make_way();
        None
    }

    fn after((): ()) {}
}

/// Finds CUPTI, and arranges to hear when torch wants it. It calls nothing of CUPTI's.
pub fn prepare<C: Client>(folder: &str) -> Result<(), Failure> {
    let torch = Library::loaded(folder, "libtorch_cpu.so")?;
    // SAFETY: they are C functions of this kind in `cupti_activity.h` and `cupti_callbacks.h`.
    if !unsafe { wrap::wrap::<Kineto<C>>(&torch, c"aoti_torch_device_type_cpu") }[0] {
        return Err("this torch does not load CUPTI as a library".into());
    }
    let find = || Api::find(&Library::holding(Kineto::<C>::originals()[0].load(SeqCst))?);
    API.get_or_init(find).as_ref().map(drop).map_err(Failure::clone)
}

/// The one subscription that a process can have. Dropping it gives CUPTI back.
pub struct Subscription {
    api: &'static Api,
    handle: usize,
    launching: Vec<(u32, u32)>,
}

impl Subscription {
    /// It traces nothing until [`Self::switch`].
    pub fn new<C: Client>() -> Result<Self, Failure> {
        let api = API.get().and_then(|api| api.as_ref().ok()).ok_or("CUPTI was not found")?;
        let mut handle = 0;
        // SAFETY: it writes one handle, and the callback lives as long as the process.
        match unsafe { (api.subscribe)(&mut handle, callback::<C>, 0) } {
            MULTIPLE_SUBSCRIBERS => return Err("another tool, such as Nsight, has CUPTI".into()),
            code => checked("cuptiSubscribe", code)?,
        }
        let is_launching = |&(domain, id): &(u32, u32)| {
            let mut name = ptr::null();
            // SAFETY: it refuses an unknown id, and otherwise gives a static C string.
            let name = unsafe {
                ((api.callback_name)(domain, id, &mut name) == 0 && !name.is_null())
                    .then(|| CStr::from_ptr(name).to_string_lossy())
            };
            // Other calls with such names only build a graph.
            name.is_some_and(|name| {
                LAUNCHING.iter().any(|it| name.contains(it)) && !name.contains("Node")
            })
        };
        let all = DOMAINS.into_iter().flat_map(|it| (1..MAX_CALLBACK_ID).map(move |id| (it, id)));
        let subscription = Self { api, handle, launching: all.filter(is_launching).collect() };
        // SAFETY: both callbacks live as long as the process.
        checked("cuptiActivityRegisterCallbacks", unsafe {
            (api.register)(requested, completed::<C>)
        })?;
        Ok(subscription)
    }

    /// Starts or stops tracing. The callbacks are on for longer, so that no kernel lacks its launch.
    pub fn switch(&self, is_on: bool) -> Result<(), Failure> {
        let Self { api, handle, launching } = self;
        let set_callbacks = || {
            for &(domain, id) in launching {
                // SAFETY: the subscription is alive. A call that it refuses gives kernels with no line.
                unsafe { (api.enable_callback)(is_on.into(), *handle, domain, id) };
            }
        };
        if is_on {
            set_callbacks();
        }
        let switch = if is_on { api.enable } else { api.disable };
        // SAFETY: it takes any number.
        let codes = activity::KINDS.map(|kind| unsafe { switch(kind) });
        if !is_on {
            set_callbacks();
        }
        codes.into_iter().try_for_each(|code| checked("switching CUPTI's records", code))
    }

    /// Has the buffers given to the client whose kernels have all run, or with `is_forced` all buffers.
    /// Returns how many records CUPTI has dropped since the last time.
    pub fn flush(&self, is_forced: bool) -> Result<usize, Failure> {
        let (flags, mut dropped) = (if is_forced { FLUSH_FORCED } else { 0 }, 0);
        // SAFETY: the buffers' callbacks are registered, and the second call writes one number.
        unsafe {
            checked("cuptiActivityFlushAll", (self.api.flush)(flags))?;
            (self.api.dropped)(0, 0, &mut dropped);
        }
        Ok(dropped)
    }

    /// Whether CUPTI has given every buffer back.
    pub fn is_drained(&self) -> bool {
        BUFFERS_OUT.load(SeqCst) == 0
    }

    /// One moment by CUPTI's clock and by ours.
    pub fn clocks(&self) -> Result<(u64, Instant), Failure> {
        let read = |()| {
            let (before, mut time_ns) = (Instant::now(), 0);
            // SAFETY: it writes one number.
            let code = unsafe { (self.api.timestamp)(&mut time_ns) };
            (before.elapsed(), code, time_ns, before)
        };
        // The thread may be preempted between the two clocks.
        let mut readings = [(); 3].map(read);
        readings.sort_unstable();
        let (took, code, time_ns, before) = readings[0];
        checked("cuptiGetTimestamp", code).map(|()| (time_ns, before + took / 2))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. `cuptiFinalize` is never called, as it can crash a program.
        unsafe { (self.api.unsubscribe)(self.handle) };
    }
}

unsafe extern "C" fn callback<C: Client>(_: usize, domain: u32, _: u32, data: *const CallbackData) {
    if !DOMAINS.contains(&domain) {
        return;
    }
    // SAFETY: in these domains CUPTI passes a `CUpti_CallbackData`, whose function has a name.
    let (data, function) = unsafe { (&*data, CStr::from_ptr((*data).function).to_bytes()) };
    let (correlation, is_exit) = (data.correlation, data.is_exit != 0);
    let _ = panic::catch_unwind(|| match is_exit {
        true => C::launched(correlation),
        false => C::launching(
            correlation,
            function.starts_with(b"cuGraph") || function.starts_with(b"cudaGraph"),
        ),
    });
}

/// It never refuses, since that can crash CUPTI before CUDA 12.9.
unsafe extern "C" fn requested(buffer: *mut *mut u64, size: *mut usize, max_records: *mut usize) {
    BUFFERS_OUT.fetch_add(1, SeqCst);
    let words = Box::into_raw(vec![0_u64; BUFFER_WORDS].into_boxed_slice());
    // SAFETY: CUPTI passes three places to fill in.
    unsafe { (*buffer, *size, *max_records) = (words.cast(), BUFFER_WORDS * 8, 0) };
}

unsafe extern "C" fn completed<C: Client>(
    _: usize,
    _: u32,
    buffer: *mut u64,
    _: usize,
    valid: usize,
) {
    let Some(Ok(api)) = API.get().filter(|_| !buffer.is_null()) else { return };
    let (mut activities, mut record) = (Vec::new(), ptr::null());
    // SAFETY: the buffer is one from `requested`, which CUPTI has given up. It walks the valid part.
    unsafe {
        while valid > 0 && (api.next_record)(buffer, valid, &mut record) == 0 {
            activities.extend(Activity::read(record));
        }
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(buffer, BUFFER_WORDS)));
    }
    let _ = panic::catch_unwind(|| C::ran(activities));
    BUFFERS_OUT.fetch_sub(1, SeqCst);
}
