//! A GPU's own figures, from the driver's management library.

use std::mem::ManuallyDrop;
use std::time::Duration;

use dltop_trace::{GpuReading, Throttling};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons as Reasons;

/// Asks NVML, which it loads at the first reading. A call can block for long, so it needs a thread of its own.
#[derive(Default)]
pub struct GpuReader {
    /// Shutting it down could only race with the end of the process.
    nvml: Option<ManuallyDrop<Nvml>>,
}

impl GpuReader {
    /// NVML renews its figures about this often.
    pub const INTERVAL: Duration = Duration::from_millis(500);

    /// What the driver says of the device at a PCI address. A figure that it lacks, as under MIG, is left out.
    pub fn read(&mut self, bus_id: &str) -> Result<GpuReading, String> {
        let nvml = match &mut self.nvml {
            Some(nvml) => nvml,
            none => none.insert(ManuallyDrop::new(
                Nvml::init().map_err(|error| format!("NVML does not start: {error}"))?,
            )),
        };
        let device = nvml
            .device_by_pci_bus_id(bus_id)
            .map_err(|error| format!("NVML does not find the device: {error}"))?;
        let reading = GpuReading {
            utilisation: device.utilization_rates().ok().map(|rates| rates.gpu),
            memory_bytes: device.memory_info().ok().map(|memory| (memory.used, memory.total)),
            milliwatts: device.power_usage().ok(),
            limit_milliwatts: device.enforced_power_limit().ok(),
            throttling: device.current_throttle_reasons().ok().map(throttling),
            ..GpuReading::default()
        };
        if reading == GpuReading::default() {
            Err("NVML answers no question".into())
        } else {
            Ok(reading)
        }
    }
}

/// An idle device, and clocks that somebody has set, are no throttling.
fn throttling(reasons: Reasons) -> Throttling {
    let is_hot = reasons.intersects(Reasons::SW_THERMAL_SLOWDOWN | Reasons::HW_THERMAL_SLOWDOWN);
    let mut throttling = Throttling::empty();
    throttling.set(Throttling::POWER, reasons.contains(Reasons::SW_POWER_CAP));
    throttling.set(Throttling::HEAT, is_hot);
    throttling.set(Throttling::HARDWARE, reasons.contains(Reasons::HW_SLOWDOWN) && !is_hot);
    throttling
}
