//! A tensor's bytes, wherever they are. A device's addresses are only ever handed to its driver.
//!
//! Reads come under the writer's lock, where a wait would stop every thread's ops and frees. So
//! [`bytes`] leaves a busy stream alone, and its caller uses [`wait`] before it takes the lock.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dltop_trace::spans::Stream as _;

use super::driver::Stream;
use super::{Device, IS_BUSY, READS, WAS_TOO_BUSY};
use crate::torch::{Extent, Storage};
use crate::{Failure, peek};

/// A larger part of a tensor is never copied.
const MOST_BYTES: usize = 256 << 20;

/// A stream may be waiting for something that the program is yet to do, as between a receive and
/// its send. To wait for it with no end would hang the program.
const PATIENCE: Duration = Duration::from_secs(5);

const UNREADABLE: &str = "its device cannot be read";

/// Waits for torch's current stream on `device`, and gives whether all its work is known to be done.
/// Nothing may be locked. `is_used` says that the program has a tensor there.
pub fn wait(device: Device, is_used: bool) -> bool {
    let Some(index) = device.cuda_index().filter(|_| READS.is_on()) else { return false };
    let waited = Stream::current(index, is_used).and_then(|stream| match stream {
        Some(stream) if stream.is_capturing()? => Ok(false),
        Some(stream) => wait_for(&stream).map(|()| true),
        None => Ok(!is_used),
    });
    waited.inspect_err(|failure| READS.stand_down(failure)).unwrap_or(false)
}

/// These bytes of the storage of a tensor that lies as `extent`, as torch's current stream has them.
pub fn bytes<'a>(
    storage: Storage<'a>,
    extent: &Extent,
    span: Range<usize>,
) -> Result<Cow<'a, [u8]>, &'static str> {
    const RESIZED: &str = "its memory has been resized";
    let Some(device) = Device::of(extent.device) else {
        return match storage.bytes(extent, span.clone()) {
            Some(bytes) => Ok(Cow::Borrowed(bytes)),
            None => copy_foreign(storage.start_of(&span).ok_or(RESIZED)?, span.len()),
        };
    };
    let index = device.cuda_index().filter(|_| READS.is_on()).ok_or(UNREADABLE)?;
    match span.len() {
        0 => Ok(Cow::Borrowed(&[])),
        length if length > MOST_BYTES => Err("it is too large to copy from its GPU"),
        length => match copy(index, storage.start_of(&span).ok_or(RESIZED)?, length) {
            Ok(copied) => copied.map(Cow::Owned),
            Err(failure) => {
                READS.stand_down(&failure);
                Err(UNREADABLE)
            }
        },
    }
}

/// Copies main memory that torch does not own.
fn copy_foreign<'a>(address: usize, length: usize) -> Result<Cow<'a, [u8]>, &'static str> {
    let mut bytes = Vec::new();
    if length > MOST_BYTES || bytes.try_reserve_exact(length).is_err() {
        return Err("it is too large to copy from outside torch");
    }
    bytes.resize(length, 0);
    peek::copy(address, &mut bytes).then_some(bytes.into()).ok_or("part of it is no longer mapped")
}

/// The inner error concerns this tensor alone.
fn copy(
    device: i8,
    address: usize,
    length: usize,
) -> Result<Result<Vec<u8>, &'static str>, Failure> {
    static HAS_PASSED: AtomicBool = AtomicBool::new(false);
    let Some(stream) = Stream::current(device, true)? else { return Ok(Err(UNREADABLE)) };
    if stream.is_capturing()? {
        return Ok(Err("its op is only being captured into a graph"));
    }
    let mut bytes = Vec::new();
    if bytes.try_reserve_exact(length).is_err() {
        return Ok(Err("there is no room for a copy of it"));
    }
    if !stream.is_device_memory(address) {
        return Err("the driver does not know a tensor's address".into());
    }
    // This takes a while, in which the stream could be given more.
    bytes.resize(length, 0);
    if !stream.is_idle()? {
        WAS_TOO_BUSY.store(true, Relaxed);
        return Ok(Err("its GPU is busy"));
    }
    stream.copy(address, &mut bytes)?;
    if !HAS_PASSED.load(Relaxed) {
        // A copy that wrote nothing, or came late, would make all tensors look equal.
        let mut again: Vec<u8> = bytes.iter().take(4096).map(|byte| !byte).collect();
        stream.copy(address, &mut again)?;
        if !bytes.starts_with(&again) {
            return Err("two copies of one tensor differ".into());
        }
        HAS_PASSED.store(true, Relaxed);
    }
    Ok(Ok(bytes))
}

fn wait_for(stream: &Stream) -> Result<(), Failure> {
    let (event, started) = (stream.create_event()?, Instant::now());
    let waited = stream.record(event).and_then(|()| {
        while !stream.has_reached(event)? {
            match started.elapsed() {
                waited if waited > PATIENCE => {
                    return Err(format!("a stream was busy for over {PATIENCE:?}"));
                }
                waited => std::thread::sleep(waited / 16),
            }
        }
        IS_BUSY.store(false, Relaxed);
        Ok(())
    });
    stream.destroy_event(event);
    waited
}
