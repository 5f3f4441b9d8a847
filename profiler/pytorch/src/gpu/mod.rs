//! What the probe does for tensors on an NVIDIA GPU: it times their ops, counts their memory, and
//! copies their bytes.
//!
//! Each of the three checks itself as it is first used. On any doubt it stands down for good and
//! names the blind spot, and launch times and lineage remain. `docs/gpu.md` has more.

mod driver;
pub mod memory;
pub mod reads;
pub mod timing;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_record::Writer;
use once_cell::race::OnceBox;

use crate::torch::{CPU, CUDA, META};

/// `all`, `none`, or a list of the parts to use.
const VARIABLE: &str = "DLTOP_GPU";

const TIMED: &str = "An op's time on a GPU runs from an event before it to one after it. That takes \
                     in the device's idle time within the op, and no kernel of compiled code or a graph.";
const OTHER: &str = "For ops on a device other than an NVIDIA GPU, times are those of the launch \
                     and not of the kernel, and memory is not counted.";
const TOO_BUSY: &str = "Some tensors on a GPU were not read, as their stream was busy with other \
                        work. Their repeats rest on lineage alone.";

static TIMES: Part = Part::new("times", "GPU times are those of the launch, and not of the kernel");
static MEMORY: Part = Part::new("memory", "GPU memory is not counted");
static READS: Part =
    Part::new("reads", "Tensors on a GPU are not read, so their repeats rest on lineage alone");

/// Whether the device had work left when it was last looked at.
static IS_BUSY: AtomicBool = AtomicBool::new(false);
/// Whether a read has been left out, since it would have had to wait.
static WAS_TOO_BUSY: AtomicBool = AtomicBool::new(false);

/// One of the three things that the probe does on a GPU.
struct Part {
    name: &'static str,
    /// What is unknown without it.
    loss: &'static str,
    /// Setting it takes no lock, which a forked child could inherit held.
    blind_spot: OnceBox<String>,
}

impl Part {
    const fn new(name: &'static str, loss: &'static str) -> Self {
        Self { name, loss, blind_spot: OnceBox::new() }
    }

    fn is_on(&self) -> bool {
        // `install` is the first to come here, and no fork can cut into that.
        static WANTED: LazyLock<String> =
            LazyLock::new(|| std::env::var(VARIABLE).unwrap_or_default());
        if !WANTED.is_empty()
            && !WANTED.split(',').any(|word| ["all", self.name].contains(&word.trim()))
        {
            self.stand_down(&format_args!("{VARIABLE} leaves out `{}`", self.name));
        }
        self.blind_spot.get().is_none()
    }

    fn stand_down(&self, reason: &dyn std::fmt::Display) {
        self.blind_spot.get_or_init(|| {
            format!("{}. That part of the probe has stood down: {reason}.", self.loss).into()
        });
    }
}

/// A `c10::Device` with memory of its own: its type, and its index or -1 for the current one.
#[derive(Clone, Copy, PartialEq)]
pub struct Device([u8; 2]);

impl Device {
    #[inline]
    pub fn of(device: [u8; 2]) -> Option<Self> {
        (![CPU, META].contains(&device[0])).then_some(Self(device))
    }

    fn cuda_index(self) -> Option<i8> {
        (self.0[0] == CUDA).then_some(self.0[1] as i8)
    }

    /// Says what cannot be known of a tensor here.
    pub fn name_blind_spots(self, writer: &mut Writer) {
        if self.cuda_index().is_none() {
            return writer.blind_spot(OTHER);
        }
        if TIMES.is_on() {
            writer.blind_spot(TIMED);
        }
        if WAS_TOO_BUSY.load(Relaxed) && READS.is_on() {
            writer.blind_spot(TOO_BUSY);
        }
        for part in [&TIMES, &MEMORY, &READS].into_iter().filter(|part| !part.is_on()) {
            part.blind_spot.get().into_iter().for_each(|sentence| writer.blind_spot(sentence));
        }
    }
}

/// Prepares for a GPU, if this torch can use one. It calls neither the driver nor torch.
pub fn install(torch_folder: &str, counts_memory: bool) {
    driver::find_torch(torch_folder);
    memory::watch(torch_folder, counts_memory);
}

/// Whether ops on a GPU will be timed there, as far as can be said before the first.
pub fn may_time() -> bool {
    driver::has_torch() && TIMES.is_on()
}

/// What the probe's own time has added to a step. A busy GPU works on meanwhile, which hides it.
#[inline]
pub fn unhidden(overhead_ns: u64) -> u64 {
    if IS_BUSY.load(Relaxed) { 0 } else { overhead_ns }
}

/// A forked child cannot use the GPU that its parent has. It only stores to atomics.
pub fn forget_the_parent() {
    IS_BUSY.store(false, Relaxed);
    driver::forget_the_parent();
}
