//! Which elements of a tensor are read for its statistics, and in which updates.

use crate::Measure;

/// A larger tensor is sampled.
pub const MAX_ELEMENTS: usize = 4096;
const RUN_LENGTH: usize = 32;

/// Evenly spaced runs of a tensor's memory, in elements. A GPU copies those in one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runs {
    /// How many.
    pub count: usize,
    /// The length of each.
    pub length: usize,
    /// From the start of one to that of the next.
    pub pitch: usize,
}

impl Runs {
    /// All of `elements`, or `limit` of them.
    pub fn over(elements: usize, limit: usize) -> Self {
        if elements <= limit {
            return Self { count: 1, length: elements, pitch: elements };
        }
        let count = (limit / RUN_LENGTH).max(2);
        // A pitch that divides a matrix's rows would meet the same few columns in each.
        let is_prime = |&n: &usize| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
        let pitch = (RUN_LENGTH..=(elements - RUN_LENGTH) / (count - 1)).rev().find(is_prime);
        Self { count, length: RUN_LENGTH, pitch: pitch.unwrap_or(RUN_LENGTH) }
    }

    /// The range of each.
    pub fn ranges(self) -> impl Iterator<Item = std::ops::Range<usize>> {
        (0..self.count).map(move |run| run * self.pitch..run * self.pitch + self.length)
    }

    /// The same in bytes.
    pub fn of_size(self, size: usize) -> Self {
        Self { length: self.length * size, pitch: self.pitch * size, ..self }
    }
}

impl Measure {
    /// `None` for no elements.
    pub fn of(values: &[f32]) -> Option<Self> {
        let first = *values.first()?;
        let count =
            |is_counted: &dyn Fn(f32) -> bool| values.iter().filter(|&&it| is_counted(it)).count();
        Some(Self {
            rms: rms(values, values, |value, _| value),
            zeros: count(&|it| it == 0.0) as f32 / values.len() as f32,
            checksum: crc32fast::hash(bytemuck::cast_slice(values)),
            is_constant: values.iter().all(|&it| it == first),
        })
    }
}

/// The root of the mean square of the difference, if the two are alike in size.
pub fn change(before: &[f32], after: &[f32]) -> Option<f32> {
    (before.len() == after.len() && !after.is_empty())
        .then(|| rms(before, after, |old, new| new - old))
}

#[inline(always)]
fn rms(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    // Lanes do not wait for each other, which lets them be vectors.
    let mut lanes = [0.0; 8];
    let ((rows, rest), (other_rows, other_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut add = |row: &[f32], other: &[f32]| {
        for (lane, (&a, &b)) in lanes.iter_mut().zip(row.iter().zip(other)) {
            *lane += f64::from(term(a, b)).powi(2);
        }
    };
    rows.iter().zip(other_rows).for_each(|(row, other)| add(row, other));
    add(rest, other_rest);
    (lanes.iter().sum::<f64>() / left.len() as f64).sqrt() as f32
}

/// Every one of an optimiser's first updates is read.
const FIRST_UPDATES: u64 = 16;
/// After those, the readings take this many elements an update, on average.
const ELEMENTS_AN_UPDATE: u64 = 1 << 16;
/// And in a sampled recording, this share of the time.
const SHARE_OF_TIME: f64 = 0.003;
const MAX_INTERVAL: u64 = 1 << 12;
/// A loss that jumps is followed by this many readings in a row. Each so many updates earn one back.
const URGENT_READINGS: u64 = 64;
const UPDATES_FOR_AN_URGENT_ONE: u64 = 256;

/// Spaces the readings of one optimiser's parameters.
///
/// Intervals are powers of two, so that ranks which choose different ones still read some updates alike.
#[derive(Clone, Debug, Default)]
pub struct Cadence {
    /// The number of the next update.
    pub next: u64,
    interval: u64,
    urgent_until: u64,
    urgent_readings: u64,
}

impl Cadence {
    /// Whether the update with this number is read.
    pub fn is_due(&self, number: u64) -> bool {
        number < FIRST_UPDATES.max(self.urgent_until) || number.is_multiple_of(self.interval.max(1))
    }

    /// Something is going wrong, so the next two updates are read, if that is affordable.
    pub fn hurry(&mut self) {
        if self.urgent_readings < URGENT_READINGS + self.next / UPDATES_FOR_AN_URGENT_ONE {
            self.urgent_readings +=
                (self.next + 2).saturating_sub(self.urgent_until.max(self.next));
            self.urgent_until = self.next + 2;
        }
    }

    /// Sets the interval from what a reading took. Only a sampled recording may give `share_of_a_step`,
    /// its time over a step's, since the counts of a whole one never depend on a clock.
    pub fn learn(&mut self, elements: u64, share_of_a_step: Option<f64>) {
        let by_time = share_of_a_step.map_or(1, |share| (share / SHARE_OF_TIME) as u64);
        let interval = by_time.max(elements / ELEMENTS_AN_UPDATE);
        self.interval = interval.min(MAX_INTERVAL).next_power_of_two();
    }
}

/// Notices a loss that is not finite, or far greater than it has been.
#[derive(Clone, Copy, Debug, Default)]
pub struct LossAlarm {
    /// The greatest of late, which decays.
    level: f32,
}

impl LossAlarm {
    /// Takes the next loss, and returns whether it is such a one.
    pub fn rings(&mut self, loss: f32) -> bool {
        let rings = !loss.is_finite() || loss.abs() > 2.0 * self.level;
        if rings && loss.is_finite() {
            self.level = loss.abs();
        }
        self.level = (self.level * 0.999).max(self.level.min(loss.abs()));
        rings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_stay_apart_within_the_tensor_and_meet_most_columns() {
        for elements in [0, 1, 4096, 4097, 5000, 512 * 512, 128 * 4096, 50_257 * 768] {
            let runs = Runs::over(elements, MAX_ELEMENTS);
            assert!(runs.pitch >= runs.length && runs.ranges().all(|run| run.end <= elements));
            assert_eq!(runs.count * runs.length, elements.min(MAX_ELEMENTS));
        }
        let met = Runs::over(128 * 512, MAX_ELEMENTS).ranges().flatten().map(|at| at % 512);
        assert!(std::collections::BTreeSet::from_iter(met).len() > 256);
    }

    #[test]
    fn a_measure_survives_great_values_and_shows_one_that_is_not_finite() {
        let measure = Measure::of(&[3e30, 0.0, -4e30, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]).unwrap();
        assert!((measure.rms / (5e30 / 3.0) - 1.0).abs() < 1e-6 && measure.zeros == 7.0 / 9.0);
        assert!(Measure::of(&[1.0, f32::NAN]).unwrap().rms.is_nan());
        assert_eq!(change(&[1.0, 1.0], &[3.0, -1.0]), Some(2.0));
    }

    #[test]
    fn urgent_readings_are_bounded() {
        let (mut cadence, mut read) = (Cadence::default(), 0);
        cadence.learn(0, Some(3.0));
        for number in 0..10_240 {
            cadence.next = number;
            cadence.hurry();
            read += u64::from(cadence.is_due(number));
        }
        assert!((100..130).contains(&read), "{read}");
    }
}
