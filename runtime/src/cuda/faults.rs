//! Bad input that only a kernel can see: an index out of range, a divisor of 0, a singular matrix.
//!
//! To ask after each op would stall the stream. So a kernel notes the first fault on the device and
//! goes on without it, and the program's next read gives the error, with the line of that op.

use std::sync::{Mutex, OnceLock};

use super::driver::{DeviceMemory, Gpu, gpu};
use super::launch::{Argument, Arguments};
use crate::cache::CACHE;
use crate::context::{self, Site};
use crate::error::{Flaw, Refusal};
use crate::lock;

/// `Fault` of `kernels/common.cuh`: the number of the check or else 0, a value, and its limit.
type Fault = [i64; 3];

struct Faults {
    /// A check's number is its position here, from 1.
    checks: Vec<(Site, Flaw)>,
    /// Whether a kernel with a check has been launched since the last look.
    is_unread: bool,
}

/// No subscriber may be told of anything under this lock: it might read a tensor, and come back here.
static FAULTS: Mutex<Faults> = Mutex::new(Faults { checks: Vec::new(), is_unread: false });
static MEMORY: OnceLock<DeviceMemory> = OnceLock::new();

/// Two arguments of a kernel: where to note a fault, and under which number. It is dropped after
/// the launch.
pub(super) struct Check([usize; 2]);

impl Check {
    pub fn new(flaw: Flaw) -> Result<Self, Refusal> {
        let address = match MEMORY.get() {
            Some(memory) => memory.address,
            None => {
                let memory =
                    gpu()?.allocate(size_of::<Fault>())?.ok_or("the GPU has no memory left")?;
                clear(gpu()?, &memory)?;
                MEMORY.get_or_init(|| memory).address
            }
        };
        let (site, mut faults) = (context::site(), lock(&FAULTS));
        let is_it = |known: &(Site, Flaw)| std::ptr::eq(known.0, site) && known.1 == flaw;
        let position = faults.checks.iter().position(is_it).unwrap_or_else(|| {
            faults.checks.push((site, flaw));
            faults.checks.len() - 1
        });
        Ok(Self([address as usize, position + 1]))
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        lock(&FAULTS).is_unread = true;
    }
}

impl Argument for Check {
    fn pack(&self, arguments: &mut Arguments) {
        arguments.words(&self.0);
    }
}

/// Gives the first fault since the last call as an error.
pub(super) fn check(gpu: &Gpu) -> Result<(), Refusal> {
    let is_unread = std::mem::take(&mut lock(&FAULTS).is_unread);
    let Some(memory) = MEMORY.get().filter(|_| is_unread) else { return Ok(()) };
    let mut fault = Fault::default();
    gpu.download(memory.address, bytemuck::cast_slice_mut(&mut fault))?;
    let [number, value, limit] = fault;
    let failed = lock(&FAULTS).checks.get((number as usize).wrapping_sub(1)).copied();
    let Some((site, flaw)) = failed else { return Ok(()) };
    clear(gpu, memory)?;
    // The op's result is worthless, and must not spare a later call its error.
    CACHE.release_all();
    let Refusal(problem) = flaw.refusal(value, limit as usize);
    Err(format!("the op at {}:{} failed on the GPU: {problem}", site.file(), site.line()).into())
}

fn clear(gpu: &Gpu, memory: &DeviceMemory) -> Result<(), Refusal> {
    gpu.upload(bytemuck::cast_slice(&Fault::default()), memory.address)
}
