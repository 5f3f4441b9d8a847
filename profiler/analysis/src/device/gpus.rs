//! Sums up what the driver and the allocator say of each GPU.

use dltop_trace::{GpuReading, Throttling};

/// One GPU over a run. The driver's figures are of all the processes that use it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Gpu {
    /// Its number in its process.
    pub index: u32,
    /// The most memory that was in use, and all that it has.
    pub memory_bytes: Option<(u64, u64)>,
    /// The most power that it may draw.
    pub limit_watts: Option<f64>,
    /// The most that the process's allocator handed out, and the most that it reserved.
    pub allocator_peaks: Option<(u64, u64)>,
    /// Every reason for which it was throttled.
    pub throttling: Throttling,
    utilisation: Mean,
    watts: Mean,
    throttled: Mean,
    is_warm: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    sum: f64,
    count: u64,
}

impl Mean {
    fn add(&mut self, value: Option<f64>) {
        self.sum += value.unwrap_or(0.0);
        self.count += u64::from(value.is_some());
    }

    fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

impl Gpu {
    /// The means start again with the first reading after the warm-up.
    pub(super) fn add(&mut self, reading: &GpuReading, is_warm: bool) {
        if is_warm
            && !self.is_warm
            && (reading.utilisation.is_some() || reading.milliwatts.is_some())
        {
            let Self { memory_bytes, allocator_peaks, .. } = *self;
            *self = Self { memory_bytes, allocator_peaks, is_warm, ..Self::default() };
        }
        let watts = |milliwatts: Option<u32>| milliwatts.map(|it| f64::from(it) / 1000.0);
        self.index = reading.device;
        self.memory_bytes = self.memory_bytes.max(reading.memory_bytes);
        self.limit_watts = watts(reading.limit_milliwatts).or(self.limit_watts);
        self.allocator_peaks = reading.allocator_peaks.or(self.allocator_peaks);
        self.throttling |= reading.throttling.unwrap_or_default();
        self.utilisation.add(reading.utilisation.map(|it| f64::from(it.min(100)) / 100.0));
        self.watts.add(watts(reading.milliwatts));
        self.throttled.add(reading.throttling.map(|it| f64::from(!it.is_empty())));
    }

    /// The number of readings that its means rest on.
    pub fn readings(&self) -> u64 {
        self.utilisation.count.max(self.watts.count)
    }

    /// The mean share of the time in which a kernel ran.
    pub fn utilisation(&self) -> Option<f64> {
        self.utilisation.get()
    }

    /// The mean power that it drew.
    pub fn watts(&self) -> Option<f64> {
        self.watts.get()
    }

    /// The share of the readings in which it was throttled.
    pub fn throttled_share(&self) -> Option<f64> {
        self.throttled.get()
    }
}
