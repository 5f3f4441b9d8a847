//! Writes allocations and frees.

use std::collections::BTreeMap;

use dltop_trace::{Alloc, Free, Gauges, GpuReading, Heap, ThreadId};
use foldhash::HashMap;

use super::out::RecordWriter;
use crate::event::{Event, Kind};

#[derive(Default)]
pub(super) struct Memory {
    /// The reserved memory of each device seen so far.
    reserved_mib: HashMap<Option<u8>, u32>,
    live_bytes: u64,
    /// The most that each device's allocator has handed out, and the most that it has reserved.
    peaks: BTreeMap<u8, (u64, u64)>,
}

impl Memory {
    pub fn finish(&self, out: &mut RecordWriter<'_>) {
        for (&device, &peaks) in &self.peaks {
            out.emit(GpuReading {
                device: device.into(),
                allocator_peaks: Some(peaks),
                ..GpuReading::default()
            });
        }
    }

    pub fn event(&mut self, event: &Event, time: u64, out: &mut RecordWriter<'_>) {
        let Kind::Memory { address: block, bytes: change, live, reserved_mib, device } = event.kind
        else {
            return;
        };
        let thread = ThreadId(event.thread);
        let time = out.time(time);
        let bytes = change.unsigned_abs();
        if let Some(device) = device.filter(|_| reserved_mib > 0) {
            let (allocated, reserved) = self.peaks.entry(device).or_default();
            *allocated = live.max(*allocated);
            *reserved = (u64::from(reserved_mib) << 20).max(*reserved);
        }
        let before = self.reserved_mib.insert(device, reserved_mib);
        if before.is_none() {
            let held = live.saturating_add_signed(change.saturating_neg());
            self.live_bytes = self.live_bytes.saturating_add(held);
            out.emit(Gauges { live_bytes: self.live_bytes, pool_bytes: 0, cache_bytes: 0, time });
        }
        self.live_bytes = self.live_bytes.saturating_add_signed(change);
        // A device's allocator goes to the system only when what it has reserved changes.
        let is_pooled = device.is_some() && before.is_none_or(|before| before == reserved_mib);
        let heap = if is_pooled { Heap::Pool } else { Heap::System };
        match change {
            1.. => out.emit(Alloc { thread, block, bytes, from: heap, time }),
            _ => out.emit(Free { thread, block, bytes, to: heap, time }),
        }
    }
}
