//! Which of the parts are in use, and what the report says of the others.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_pytorch_core::{Device, Sink};
use once_cell::race::OnceBox;

use crate::sys::cuda;

/// `all`, `none`, or a list of the parts to use. Without it, all but [`KERNELS`] are.
const VARIABLE: &str = "DLTOP_GPU";

const TIMED: &str = "Ops on a GPU are timed by events, which show neither kernels outside ops nor \
                     whether the device works between them. `DLTOP_GPU=all` traces every kernel.";
const UNSEEN_WAITS: &str = "Waits for a GPU cannot be seen here, so they count as ops.";
const OTHER: &str = "For ops on a device other than an NVIDIA GPU, times are those of the launch \
                     and not of the kernel, and memory is not counted.";
const TOO_BUSY: &str = "Some tensors on a GPU were not read, as their stream was busy with other \
                        work. Their repeats rest on lineage alone.";

pub static TIMES: Part =
    Part::new("times", "GPU times are those of the launch, and not of the kernel");
/// It has not run on a card, so it is off unless asked for.
pub static KERNELS: Part = Part {
    name: "kernels",
    loss: "Kernels are not traced",
    is_default: false,
    blind_spot: OnceBox::new(),
};
pub static DEVICE: Part = Part::new("device", "The GPU's utilisation and power are not read");
pub static MEMORY: Part = Part::new("memory", "GPU memory is not counted");
pub static READS: Part =
    Part::new("reads", "Tensors on a GPU are not read, so their repeats rest on lineage alone");
pub static LAYERS: Part =
    Part::new("layers", "Losses, weights and activations on a GPU are not sampled");

/// Whether the device had work left when it was last looked at.
pub static IS_BUSY: AtomicBool = AtomicBool::new(false);
/// Whether a read has been left out, since it would have had to wait.
pub static WAS_TOO_BUSY: AtomicBool = AtomicBool::new(false);
pub static MISSES_WAITS: AtomicBool = AtomicBool::new(false);

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// One of the things that the probe does on a GPU.
pub struct Part {
    name: &'static str,
    /// What is unknown without it.
    loss: &'static str,
    is_default: bool,
    /// Setting it takes no lock, which a forked child could inherit held.
    blind_spot: OnceBox<String>,
}

impl Part {
    const fn new(name: &'static str, loss: &'static str) -> Self {
        Self { name, loss, is_default: true, blind_spot: OnceBox::new() }
    }

    pub fn is_on(&self) -> bool {
        // The probe's installation is the first to come here, and no fork can interrupt that.
        static WANTED: LazyLock<String> =
            LazyLock::new(|| std::env::var(VARIABLE).unwrap_or_default());
        let is_named = WANTED.split(',').any(|word| ["all", self.name].contains(&word.trim()));
        if !(is_named || WANTED.is_empty() && self.is_default) {
            if !self.is_default {
                return false;
            }
            self.stand_down(&format_args!("{VARIABLE} leaves out `{}`", self.name));
        }
        self.blind_spot.get().is_none()
    }

    /// Why it has stood down, if it has.
    pub fn blind_spot(&self) -> Option<&String> {
        self.blind_spot.get()
    }

    pub fn stand_down(&self, reason: &dyn std::fmt::Display) {
        self.blind_spot.get_or_init(|| {
            format!("{}. That part of the probe has stood down: {reason}.", self.loss).into()
        });
    }
}

/// Says what cannot be known of an op on this device.
pub fn name_blind_spots(sink: &mut impl Sink, device: Device) {
    if device.cuda_index().is_none() {
        return sink.blind_spot(OTHER);
    }
    IS_IN_USE.store(true, Relaxed);
    if TIMES.is_on() && !KERNELS.is_on() {
        sink.blind_spot(TIMED);
    }
    if MISSES_WAITS.load(Relaxed) {
        sink.blind_spot(UNSEEN_WAITS);
    }
    if WAS_TOO_BUSY.load(Relaxed) && READS.is_on() {
        sink.blind_spot(TOO_BUSY);
    }
    name_parts_that_are_off(sink);
}

pub fn name_parts_that_are_off(sink: &mut impl Sink) {
    let timing = if KERNELS.is_on() { &KERNELS } else { &TIMES };
    for part in [&KERNELS, timing, &MEMORY, &READS, &LAYERS, &DEVICE] {
        if !part.is_on()
            && let Some(sentence) = part.blind_spot()
        {
            sink.blind_spot(sentence);
        }
    }
}

/// Whether an op has run on an NVIDIA GPU.
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// Whether ops on a GPU will be timed there, as far as can be said before the first.
pub fn may_time() -> bool {
    cuda::has_torch() && (TIMES.is_on() || KERNELS.is_on())
}

/// What the probe's own time has added to a step. A busy GPU keeps working meanwhile, which hides it.
#[inline]
pub fn unhidden(overhead_ns: u64) -> u64 {
    if IS_BUSY.load(Relaxed) { 0 } else { overhead_ns }
}

/// A forked child cannot use the GPU that its parent has. It only stores to atomics.
pub fn forget_the_parent() {
    IS_BUSY.store(false, Relaxed);
    cuda::forget_the_parent();
}
