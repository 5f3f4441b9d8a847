//! A tensor's bytes, wherever they are. A device's addresses are only ever handed to its driver.
//!
//! [`bytes`] leaves a busy stream alone, so its caller uses [`wait`] first. Neither may be called
//! under the probe's lock, where it would stop every thread's ops and frees.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use dltop_pytorch_core::Device;

use super::parts::{IS_BUSY, READS, WAS_TOO_BUSY};
use crate::probe::lock::assert_unlocked;
use crate::sys::cuda::Stream;
use crate::sys::{Failure, Storage};

/// A larger part of a tensor is never copied.
const MAX_BYTES: usize = 256 << 20;

/// A stream may be waiting for something that the program is yet to do, as between a receive and
/// its send. To wait for it with no end would hang the program.
const TIMEOUT: Duration = Duration::from_secs(5);

const UNREADABLE: &str = "its device cannot be read";

/// Waits for torch's current stream on `device`, and returns whether all its work is known to be done.
/// `has_tensor` says that the program has a tensor there.
pub fn wait(device: Device, has_tensor: bool) -> bool {
    assert_unlocked();
    let Some(index) = readable_index(device) else { return false };
    let waited = Stream::current(index, has_tensor).and_then(|stream| match stream {
        Some(stream) if stream.is_capturing()? => Ok(false),
        Some(stream) => stream.wait(TIMEOUT).map(|()| {
            IS_BUSY.store(false, Relaxed);
            true
        }),
        None => Ok(!has_tensor),
    });
    waited.inspect_err(|failure| READS.stand_down(failure)).unwrap_or(false)
}

/// These bytes of a storage, as torch's current stream has them.
pub fn bytes(storage: Storage<'_>, span: Range<usize>) -> Result<Cow<'_, [u8]>, &'static str> {
    assert_unlocked();
    if let Some(bytes) = storage.bytes(span.clone()) {
        return Ok(Cow::Borrowed(bytes));
    }
    let device = storage.device();
    if device.is_accelerator() && span.is_empty() {
        return Ok(Cow::Borrowed(&[]));
    }
    if !storage.holds(&span) {
        return Err("its memory has been resized");
    }
    if !device.is_accelerator() {
        return copy_foreign(storage, &span).map(Cow::Owned);
    }
    let index = readable_index(device).ok_or(UNREADABLE)?;
    if span.len() > MAX_BYTES {
        return Err("it is too large to copy from its GPU");
    }
    let copied = copy(index, storage, span).inspect_err(|failure| READS.stand_down(failure));
    copied.unwrap_or(Err(UNREADABLE)).map(Cow::Owned)
}

fn readable_index(device: Device) -> Option<i8> {
    if READS.is_on() { device.cuda_index() } else { None }
}

/// Copies main memory that torch does not own.
fn copy_foreign(storage: Storage<'_>, span: &Range<usize>) -> Result<Vec<u8>, &'static str> {
    let mut bytes = Vec::new();
    if span.len() > MAX_BYTES || bytes.try_reserve_exact(span.len()).is_err() {
        return Err("it is too large to copy from outside torch");
    }
    bytes.resize(span.len(), 0);
    storage.copy_to(span.start, &mut bytes).then_some(bytes).ok_or("part of it is no longer mapped")
}

/// The inner error concerns this tensor alone.
fn copy(
    device: i8,
    storage: Storage<'_>,
    span: Range<usize>,
) -> Result<Result<Vec<u8>, &'static str>, Failure> {
    static HAS_PASSED: AtomicBool = AtomicBool::new(false);
    let Some(stream) = Stream::current(device, true)? else { return Ok(Err(UNREADABLE)) };
    if stream.is_capturing()? {
        return Ok(Err("its op is only being captured into a graph"));
    }
    let (mut bytes, length) = (Vec::new(), span.len());
    if bytes.try_reserve_exact(length).is_err() {
        return Ok(Err("there is no room for a copy of it"));
    }
    let region = stream.locate(storage, span)?;
    // This takes a while, in which the stream could be given more.
    bytes.resize(length, 0);
    if !stream.is_idle()? {
        WAS_TOO_BUSY.store(true, Relaxed);
        return Ok(Err("its GPU is busy"));
    }
    stream.copy(&region, &mut bytes)?;
    if !HAS_PASSED.load(Relaxed) {
        // A copy that wrote nothing, or came late, would make all tensors look equal.
        let mut again: Vec<u8> = bytes.iter().take(4096).map(|byte| !byte).collect();
        stream.copy(&region, &mut again)?;
        if !bytes.starts_with(&again) {
            return Err("two copies of one tensor differ".into());
        }
        HAS_PASSED.store(true, Relaxed);
    }
    Ok(Ok(bytes))
}
