//! The thread that collects CUPTI's kernels and reads each GPU's figures. Either can block for long.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use dltop_pytorch_core::{Event, Sink};
use dltop_record::GpuReader;
use dltop_trace::GpuReading;

use super::{memory, parts, timing};
use crate::probe::process::{PROBE, Probe};
use crate::sys::cuda;

const TICK: Duration = Duration::from_millis(100);
/// How long an ending program waits for its queued work to be timed. CUDA would wait for it anyway.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Monitor {
    /// A bit for each device on which an op has run.
    devices: AtomicU64,
    /// Asks the thread to end, which drops the sender that it is given.
    stop: OnceLock<Sender<Sender<()>>>,
}

impl Monitor {
    /// Notes that the program has a context on a device. Returns whether that is new.
    pub fn add(&self, device: i8) -> bool {
        let bit = 1_u64.checked_shl(device as u32).unwrap_or(0);
        if self.devices.load(Relaxed) & bit == bit {
            return false;
        }
        self.devices.fetch_or(bit, Relaxed);
        self.stop.get_or_init(|| {
            let (stop, stopped) = mpsc::channel();
            let run =
                move || _ = PROBE.get().inspect(|probe| probe.guarded(|| run(probe, &stopped)));
            if let Err(error) = dltop_record::spawn("dltop-gpu", run) {
                [&parts::KERNELS, &parts::DEVICE].iter().for_each(|it| it.stand_down(&error));
            }
            stop
        });
        true
    }

    /// Writes the last times and figures. The thread must be done before CUDA's libraries shut down.
    pub fn finish(&self, probe: &Probe) {
        let Some(stop) = self.stop.get() else { return };
        let (done, is_done) = mpsc::channel();
        let _ = stop.send(done);
        if probe.recorder.is_recording() {
            timing::write_the_rest(probe, PATIENCE);
        }
        let _ = is_done.recv_timeout(PATIENCE * 2);
        probe.write_between_windows(|_, sink| parts::name_parts_that_are_off(sink));
    }
}

fn run(probe: &Probe, stopped: &Receiver<Sender<()>>) {
    let mut reader = GpuReader::default();
    let mut last_reading: Option<Instant> = None;
    let _done = loop {
        match stopped.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => probe.gpus.tracer.collect(probe),
            done => break done,
        }
        if probe.recorder.is_recording()
            && last_reading.is_none_or(|it| it.elapsed() >= GpuReader::INTERVAL)
        {
            last_reading = Some(Instant::now());
            write_readings(probe, |device| read(&mut reader, device).unwrap_or_default());
        }
    };
    probe.gpus.tracer.finish(probe, PATIENCE);
    // The device has little to do by now, so this adds only the allocator's last peaks.
    write_readings(probe, |_| GpuReading::default());
}

fn read(reader: &mut GpuReader, device: u32) -> Option<GpuReading> {
    let reading = parts::DEVICE.is_on().then(|| reader.read(&cuda::bus_id(device)?))?;
    reading.inspect_err(|failure| parts::DEVICE.stand_down(failure)).ok()
}

fn write_readings(probe: &Probe, mut read: impl FnMut(u32) -> GpuReading) {
    let devices = probe.gpus.monitor.devices.load(Relaxed);
    for device in (0..u64::BITS).filter(|device| devices >> device & 1 == 1) {
        let reading = GpuReading { device, allocator_peaks: memory::peaks(device), ..read(device) };
        if reading != (GpuReading { device, ..GpuReading::default() }) {
            probe.write_between_windows(|_, sink| sink.push(Event::GpuReading(reading)));
        }
    }
}
