//! Computes a tensor's statistics. This is what `--watch nan` costs, so the usual case is one vectorised pass.

use dltop_trace::Statistics;

use super::elements::{Elements, Type, from_bf16, from_f16};

/// Sums in f32 keep about five digits over this many elements.
const BLOCK: usize = 4096;
const LANES: usize = 16;
const BINS: usize = 32;

pub(super) fn statistics(elements: &Elements<'_>) -> Statistics {
    let mut all = Statistics::default();
    let repeats = elements.for_each_block(|bytes| {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature that the function was compiled for.
            return unsafe { add_with_avx2(&mut all, elements.kind, bytes) };
        }
        add(&mut all, elements.kind, bytes);
    });
    let Statistics { finite, zeros, nans, positive_infs, negative_infs, .. } = &mut all;
    for count in [finite, zeros, nans, positive_infs, negative_infs] {
        *count = count.saturating_mul(repeats);
    }
    all
}

pub(super) fn histogram(elements: &Elements<'_>, of: &Statistics) -> Vec<u64> {
    // Halves, as the whole range may be more than an f64 holds.
    let (low, width) = (of.minimum / 2.0, of.maximum / 2.0 - of.minimum / 2.0);
    let mut bins = vec![0_u64; if of.finite == 0 { 0 } else { BINS }];
    let repeats = elements.for_each_block(|bytes| {
        let numbers = bytes.chunks_exact(elements.kind.size()).map(|it| elements.kind.real(it));
        for number in numbers.filter(|number| number.is_finite()) {
            let bin = (((number / 2.0 - low) / width * BINS as f64) as usize).min(BINS - 1);
            if let Some(count) = bins.get_mut(bin) {
                *count += 1;
            }
        }
    });
    bins.into_iter().map(|count| count.saturating_mul(repeats)).collect()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn add_with_avx2(all: &mut Statistics, kind: Type, bytes: &[u8]) {
    add(all, kind, bytes);
}

#[inline(always)]
fn add(all: &mut Statistics, kind: Type, bytes: &[u8]) {
    for block in bytes.chunks(BLOCK * kind.size()) {
        let part = match kind {
            Type::F32 => of_f32s(block.as_chunks().0, f32::from_le_bytes),
            Type::F16 => of_f32s(block.as_chunks().0, from_f16),
            Type::Bf16 => of_f32s(block.as_chunks().0, from_bf16),
            Type::F64 => of_any_numbers(block.as_chunks().0, f64::from_le_bytes),
            _ => {
                let numbers = block.chunks_exact(kind.size()).map(|bytes| kind.real(bytes));
                of_any_numbers(&numbers.collect::<Vec<_>>(), |number| number)
            }
        };
        merge(all, &part);
    }
}

/// Visits each item with its lane. Lanes do not wait for each other, which lets them be vectors.
#[inline(always)]
fn in_lanes<T: Copy, const N: usize>(items: &[T], mut visit: impl FnMut(usize, T)) {
    let (rows, rest) = items.as_chunks::<N>();
    for row in rows {
        row.iter().enumerate().for_each(|(lane, &item)| visit(lane, item));
    }
    // A lane that is known only at run time would keep all of them out of registers.
    rest.iter().for_each(|&item| visit(0, item));
}

/// One pass that assumes every number is finite and of a moderate size, and checks that afterwards.
#[inline(always)]
fn of_f32s<T: Copy>(items: &[T], read: impl Fn(T) -> f32) -> Statistics {
    // Sums around one of the numbers do not cancel when the mean is far greater than the spread.
    let first = read(items[0]);
    let (mut low, mut high, mut zeros) = ([first; LANES], [first; LANES], [0_u32; LANES]);
    let (mut sums, mut squares) = ([0_f32; LANES], [0_f32; LANES]);
    in_lanes::<T, LANES>(items, |lane, item| {
        let (number, distance) = (read(item), read(item) - first);
        low[lane] = if low[lane] < number { low[lane] } else { number };
        high[lane] = if high[lane] > number { high[lane] } else { number };
        zeros[lane] += u32::from(number == 0.0);
        sums[lane] += distance;
        squares[lane] += distance * distance;
    });
    let [sum, square] = [sums, squares].map(|lanes| lanes.map(f64::from).iter().sum::<f64>());
    let (minimum, maximum) =
        (low.into_iter().fold(first, f32::min), high.into_iter().fold(first, f32::max));
    let squares_vanish = maximum > minimum && maximum - minimum < 1e-15;
    if !square.is_finite() || squares_vanish {
        return of_any_numbers(items, |item| read(item).into());
    }
    let (shift, deviation) = moments(sum, square, items.len() as u64);
    Statistics {
        finite: items.len() as u64,
        zeros: zeros.iter().sum::<u32>().into(),
        minimum: minimum.into(),
        maximum: maximum.into(),
        mean: f64::from(first) + shift,
        deviation,
        ..Statistics::default()
    }
}

#[inline(always)]
fn of_any_numbers<T: Copy>(items: &[T], read: impl Fn(T) -> f64) -> Statistics {
    let (mut low, mut high) = ([f64::MAX; 4], [f64::MIN; 4]);
    let [mut zeros, mut nans, mut above, mut below] = [[0_u64; 4]; 4];
    in_lanes::<T, 4>(items, |lane, item| {
        let number = read(item);
        low[lane] = if (number < low[lane]) & (number >= f64::MIN) { number } else { low[lane] };
        high[lane] = if (number > high[lane]) & (number <= f64::MAX) { number } else { high[lane] };
        zeros[lane] += u64::from(number == 0.0);
        nans[lane] += u64::from(number.is_nan());
        above[lane] += u64::from(number > f64::MAX);
        below[lane] += u64::from(number < f64::MIN);
    });
    let [zeros, nans, positive_infs, negative_infs] =
        [zeros, nans, above, below].map(|lanes| lanes.iter().sum());
    let finite = items.len() as u64 - nans - positive_infs - negative_infs;
    let counts =
        Statistics { finite, zeros, nans, positive_infs, negative_infs, ..Statistics::default() };
    let Some(first) = items.iter().map(|&item| read(item)).find(|number| number.is_finite()) else {
        return counts;
    };
    let (minimum, maximum) =
        (low.into_iter().fold(first, f64::min), high.into_iter().fold(first, f64::max));
    let unit = unit(minimum, maximum);
    let (factor, [mut sums, mut squares]) = (unit.recip(), [[0.0; 4]; 2]);
    in_lanes::<T, 4>(items, |lane, item| {
        let number = if read(item).is_finite() { read(item) } else { first };
        let distance = number * factor - first * factor;
        sums[lane] += distance;
        squares[lane] += distance * distance;
    });
    let (shift, deviation) = moments(sums.iter().sum(), squares.iter().sum(), finite);
    let mean = ((first * factor + shift) * unit).clamp(minimum, maximum);
    Statistics { minimum, maximum, mean, deviation: (deviation * unit).min(f64::MAX), ..counts }
}

/// A power of two, in units of which the square of any number in the range is finite.
fn unit(minimum: f64, maximum: f64) -> f64 {
    let greatest = maximum.max(-minimum).clamp(1e-300, 1e300);
    f64::from_bits(greatest.to_bits() & f64::INFINITY.to_bits())
}

/// The mean and the standard deviation.
fn moments(sum: f64, squares: f64, count: u64) -> (f64, f64) {
    let mean = sum / count as f64;
    (mean, (squares / count as f64 - mean * mean).max(0.0).sqrt())
}

fn merge(all: &mut Statistics, part: &Statistics) {
    let mut both = if all.finite == 0 { *part } else { *all };
    if all.finite > 0 && part.finite > 0 {
        let (minimum, maximum) = (all.minimum.min(part.minimum), all.maximum.max(part.maximum));
        let (unit, share) =
            (unit(minimum, maximum), part.finite as f64 / (all.finite + part.finite) as f64);
        let [mean, other_mean, deviation, other_deviation] =
            [all.mean, part.mean, all.deviation, part.deviation].map(|figure| figure / unit);
        let within = (1.0 - share) * deviation.powi(2) + share * other_deviation.powi(2);
        let between = (1.0 - share) * share * (other_mean - mean).powi(2);
        let mean = ((mean + share * (other_mean - mean)) * unit).clamp(minimum, maximum);
        let deviation = ((within + between).sqrt() * unit).min(f64::MAX);
        both = Statistics { minimum, maximum, mean, deviation, ..both };
    }
    *all = Statistics {
        finite: all.finite + part.finite,
        zeros: all.zeros + part.zeros,
        nans: all.nans + part.nans,
        positive_infs: all.positive_infs + part.positive_infs,
        negative_infs: all.negative_infs + part.negative_infs,
        ..both
    };
}

#[cfg(test)]
mod tests {
    use dltop_trace::debug::inspection::View;

    use super::*;

    fn of(dtype: &str, bytes: &[u8], axes: &[(u64, i64)]) -> Statistics {
        let (shape, strides) = axes.iter().copied().unzip();
        statistics(&Elements::new(&View { dtype, shape, strides }, bytes).unwrap())
    }

    #[test]
    fn the_deviation_survives_a_great_mean_and_the_ends_of_each_range() {
        // Half of the numbers lie at each end, in more than one block.
        let ends = |low: f64, high: f64| (0..10_002).map(move |at| [low, high][at / 5001]);
        for (low, high) in [(1e6, 1e6 + 1.0), (-1e-30, 1e-30), (f32::MIN.into(), 0.0)] {
            let bytes: Vec<u8> = ends(low, high).flat_map(|it| (it as f32).to_le_bytes()).collect();
            let deviation = of("f32", &bytes, &[(10_002, 1)]).deviation;
            assert!((deviation / ((high - low) / 2.0) - 1.0).abs() < 1e-4, "{low}: {deviation}");
        }
        let bytes: Vec<u8> = ends(-1e308, 1e308).flat_map(f64::to_le_bytes).collect();
        assert!((of("f64", &bytes, &[(10_002, 1)]).deviation / 1e308 - 1.0).abs() < 1e-9);
    }

    #[test]
    fn a_view_counts_its_own_elements_as_often_as_it_has_them() {
        let bytes =
            [1.0, f32::NAN, 0.0, f32::NAN, f32::NEG_INFINITY].map(f32::to_le_bytes).concat();
        let many = 1 << 40;
        let counts = Statistics { finite: 2 * many, zeros: many, ..Statistics::default() };
        assert_eq!(
            of("f32", &bytes, &[(many, 0), (3, 2)]),
            Statistics { negative_infs: many, maximum: 1.0, mean: 0.5, deviation: 0.5, ..counts }
        );
        let view = View {
            dtype: "f32",
            shape: [3].into_iter().collect(),
            strides: [3].into_iter().collect(),
        };
        assert!(Elements::new(&view, &bytes).is_err());
    }
}
