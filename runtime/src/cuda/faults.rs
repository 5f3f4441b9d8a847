//! Bad input that only a kernel can see: an index out of range, a divisor of 0, a singular matrix.
//!
//! Checking after each op would stall the stream. So a kernel records the first fault on the device
//! and continues, and the program's next read returns the error, with the line of that op.

use std::sync::{Mutex, OnceLock};

use super::driver::{DeviceMemory, Gpu, gpu};
use super::launch::{Argument, Arguments};
use crate::cache::CACHE;
use crate::context::{self, Site};
use crate::error::{BadInput, OpError};
use crate::lock;

/// `Fault` of `kernels/common.cuh`: the number of the check or else 0, a value, and its limit.
type Fault = [i64; 3];

struct Faults {
    /// A check's number is its position here, from 1.
    checks: Vec<(Site, BadInput)>,
    /// Whether a kernel with a check has been launched since faults were last read.
    is_unread: bool,
}

/// Emit no event under this lock: a subscriber might read a tensor, which takes the lock again.
static FAULTS: Mutex<Faults> = Mutex::new(Faults { checks: Vec::new(), is_unread: false });
static MEMORY: OnceLock<DeviceMemory> = OnceLock::new();

/// Two arguments of a kernel: where to record a fault, and under which number. It is dropped after
/// the launch.
pub(super) struct Check {
    address: usize,
    number: usize,
}

impl Check {
    pub fn new(bad_input: BadInput) -> Result<Self, OpError> {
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
        let is_same_check =
            |known: &(Site, BadInput)| std::ptr::eq(known.0, site) && known.1 == bad_input;
        let position = faults.checks.iter().position(is_same_check).unwrap_or_else(|| {
            faults.checks.push((site, bad_input));
            faults.checks.len() - 1
        });
        Ok(Self { address: address as usize, number: position + 1 })
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        lock(&FAULTS).is_unread = true;
    }
}

impl Argument for Check {
    fn pack(&self, arguments: &mut Arguments) {
        arguments.words(&[self.address, self.number]);
    }
}

/// Returns the first fault since the last call as an error.
pub(super) fn check(gpu: &Gpu) -> Result<(), OpError> {
    let is_unread = std::mem::take(&mut lock(&FAULTS).is_unread);
    if !is_unread {
        return Ok(());
    }
    let Some(memory) = MEMORY.get() else { return Ok(()) };
    let mut fault = Fault::default();
    gpu.download(memory.address, bytemuck::cast_slice_mut(&mut fault))?;
    let [number, value, limit] = fault;
    let failed = lock(&FAULTS).checks.get((number as usize).wrapping_sub(1)).copied();
    let Some((site, bad_input)) = failed else { return Ok(()) };
    clear(gpu, memory)?;
    // The op's result is invalid. A cache hit on it would hide the error from a later call.
    CACHE.release_all();
    let OpError(problem) = bad_input.to_error(value, limit as usize);
    Err(format!("the op at {}:{} failed on the GPU: {problem}", site.file(), site.line()).into())
}

fn clear(gpu: &Gpu, memory: &DeviceMemory) -> Result<(), OpError> {
    gpu.upload(bytemuck::cast_slice(&Fault::default()), memory.address)
}
