//! Reads the driver's figures of the runtime's GPU, on a thread of its own.

use std::sync::Once;
use std::thread;

use dltop_record::{GpuReader, Recorder};

/// Starts that thread at the first call. `bus_id` is the device's PCI address.
pub(crate) fn monitor(recorder: &'static Recorder, bus_id: &str) {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let bus_id = bus_id.to_owned();
        let run = move || {
            let reason = read_until_failure(recorder, &bus_id);
            recorder
                .blind_spot(&format!("The GPU's utilisation and power are not read: {reason}."));
        };
        // Without the thread there are only no readings.
        let _ = dltop_record::spawn("dltop-gpu", run);
    });
}

fn read_until_failure(recorder: &Recorder, bus_id: &str) -> String {
    let mut reader = GpuReader::default();
    loop {
        match recorder.is_recording().then(|| reader.read(bus_id)) {
            Some(Ok(reading)) => _ = recorder.write(|writer| writer.emit(reading)),
            Some(Err(reason)) => return reason,
            None => {}
        }
        thread::sleep(GpuReader::INTERVAL);
    }
}
