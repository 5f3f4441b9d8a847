//! A make-believe GPU with one stream. Its kernels are recorded only as the process ends.

use dltop_trace::{
    Capabilities, DeviceWait, Kernel, KernelKind, KernelTiming, NameId, OpId, Record, Sample,
    SampleFlags, ThreadState, TimeKind, Timestamp,
};

use super::recorder::{Recorder, THREAD, with};

pub struct Gpu {
    timing: KernelTiming,
    busy_until: u64,
    pub records: Vec<Record>,
}

/// Puts all later tensors on a GPU, whose kernels are traced or else timed by events.
pub fn on_a_gpu(timing: KernelTiming) {
    with(|recorder| {
        recorder.process.capabilities |= Capabilities::KERNELS;
        recorder.gpu = Some(Gpu { timing, busy_until: 0, records: Vec::new() });
    });
}

/// Launches a kernel with no op, as Triton and NCCL do. Events do not see it.
pub fn launch_outside_ops(kind: KernelKind, duration_ns: u64) {
    with(|recorder| {
        let name = recorder.name("kernel");
        recorder.launch(name, kind, None, duration_ns);
    });
}

/// Waits for the GPU.
pub fn synchronize() {
    with(|recorder| recorder.wait(None));
}

/// The recorder waits for it, to read a tensor.
pub fn recorder_waits() {
    with(|recorder| recorder.wait(Some(true)));
}

impl Recorder {
    /// On a GPU, samples the time since `start`, so that samples cover the whole step.
    pub fn sample_since(&mut self, start: Timestamp, kind: TimeKind, state: ThreadState) {
        if self.gpu.is_some() {
            let (thread, flags, duration_ns) =
                (Some(THREAD), SampleFlags::CAPTURED, self.now().ns_since(start));
            self.push(Sample {
                thread,
                os_thread: 1,
                stack: None,
                kind,
                state,
                flags,
                start,
                duration_ns,
            });
        }
    }

    pub fn launch(&mut self, name: NameId, kind: KernelKind, op: Option<OpId>, duration_ns: u64) {
        let now = self.now();
        let Some(gpu) = self.gpu.as_mut().filter(|_| duration_ns > 0) else { return };
        let start = Timestamp(gpu.busy_until.max(now.0));
        gpu.busy_until = start.0 + duration_ns;
        let timing = match gpu.timing {
            KernelTiming::Traced => KernelTiming::Traced,
            _ if op.is_none() => return,
            _ if duration_ns < 8_000 => KernelTiming::TooShort,
            timing => timing,
        };
        let kernel = Kernel {
            op,
            start,
            duration_ns,
            launched: Some(now),
            ..Kernel::new(name, kind, timing)
        };
        gpu.records.push(kernel.into());
    }

    pub fn wait(&mut self, is_own: Option<bool>) {
        let Some(gpu) = &self.gpu else { return };
        let duration_ns = gpu.busy_until.saturating_sub(self.now().0);
        let (name, start) = (self.name("synchronize"), self.spend(duration_ns));
        self.sample_since(start, TimeKind::Other, ThreadState::WaitingForGpu);
        self.push(DeviceWait { name, thread: THREAD, start, duration_ns, is_own });
    }
}
