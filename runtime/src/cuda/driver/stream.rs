//! The one stream, and the times of the work on it.

use std::sync::LazyLock;
use std::time::Instant;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys;
use dltop_trace::KernelKind;
use dltop_trace::spans::{self, Spans};

use super::{During, Gpu};
use crate::error::OpError;
use crate::{events, lock};

/// With this many kernels unread, a launch looks for those that have run.
const MAX_UNREAD_KERNELS: usize = 64;

type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;

/// Never destroyed. The function is `cuEventElapsedTime`.
pub(super) struct Stream(pub sys::CUstream, Elapsed);

#[derive(Default)]
pub(super) struct Queue {
    spans: Spans<sys::CUevent, (u64, &'static str, KernelKind)>,
    launches: u64,
}

impl Stream {
    pub fn create() -> Result<Self, OpError> {
        // cudarc hard-codes one version of this function, and the second is only in CUDA 12.8 and
        // later.
        let elapsed = ["cuEventElapsedTime_v2", "cuEventElapsedTime"].iter().find_map(|name| {
            // SAFETY: the library is present and stays loaded, and both versions have this type.
            unsafe { sys::culib().get::<Elapsed>(name.as_bytes()) }.ok().map(|symbol| *symbol)
        });
        let stream = result::stream::create(StreamKind::NonBlocking).during("cuStreamCreate")?;
        Ok(Self(stream, elapsed.ok_or("the NVIDIA driver lacks cuEventElapsedTime")?))
    }
}

impl Gpu {
    /// Runs `queue_work`, which submits one piece of work. That is timed if a subscriber wants it.
    pub(super) fn enqueue(
        &self,
        name: &'static str,
        kind: KernelKind,
        queue_work: impl FnOnce() -> Result<(), OpError>,
    ) -> Result<(), OpError> {
        self.bind()?;
        let (timed, mut queue) = (events::wants_kernels(), lock(&self.queue));
        if !timed {
            return queue_work();
        }
        let begun = queue.spans.begin(&self.stream, now_ns())?;
        queue_work().inspect_err(|_| queue.spans.abandon(begun))?;
        queue.launches += 1;
        let launch = queue.launches;
        let ended = queue.spans.end(&self.stream, begun, now_ns(), 0)?;
        queue.spans.keep(ended, (launch, name, kind));
        let has_many = queue.spans.pending() >= MAX_UNREAD_KERNELS;
        drop(queue);
        events::launched(launch);
        if has_many { self.report_times() } else { Ok(()) }
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<(), OpError> {
        self.bind()?;
        let started = Instant::now();
        // SAFETY: the stream is never destroyed.
        unsafe { result::stream::synchronize(self.stream.0) }.during("the GPU's work")?;
        events::waited_for_device(started.elapsed());
        self.report_times()
    }

    /// Emits an event for each timed launch that has finished, without waiting for any.
    pub fn report_times(&self) -> Result<(), OpError> {
        self.bind()?;
        loop {
            // A subscriber must not run under the lock.
            let span = lock(&self.queue).spans.next(&self.stream, now_ns())?;
            let Some(span) = span else { return Ok(()) };
            events::kernel(&span, now_ns(), &self.bus_id);
        }
    }
}

/// Every event comes from `create_event`, and none is ever destroyed.
impl spans::Stream for Stream {
    type Event = sys::CUevent;
    type Error = OpError;

    fn create_event(&self) -> Result<sys::CUevent, OpError> {
        result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).during("cuEventCreate")
    }

    fn record(&self, event: sys::CUevent) -> Result<(), OpError> {
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(event, self.0) }.during("cuEventRecord")
    }

    fn has_reached(&self, event: sys::CUevent) -> Result<bool, OpError> {
        // SAFETY: the event is alive.
        match unsafe { result::event::query(event) } {
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            answer => answer.map(|()| true).during("the GPU's work"),
        }
    }

    fn milliseconds(&self, from: sys::CUevent, to: sys::CUevent) -> Result<f32, OpError> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and it writes one float.
        unsafe { self.1(&mut milliseconds, from, to) }.result().during("cuEventElapsedTime")?;
        Ok(milliseconds)
    }
}

fn now_ns() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as u64
}
