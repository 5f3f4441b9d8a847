//! Whether two runs computed the same, by their first steps.

use foldhash::HashMap;
use serde::Serialize;

use super::{Metric, Parameter, Training};
use crate::text;

const UPDATES: usize = 8;
/// Training can magnify rounding, so the steps after an error of this share prove nothing.
const GROWING: f32 = 1e-4;
/// A figure that differs by more than this share is no rounding, even in half precision.
const TOLERANCE: f32 = 0.01;
/// Beside the greatest gradient of an update, a smaller one may be rounding alone.
const NEGLIGIBLE: f32 = 1e-3;

/// How the results of two runs compare.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "verdict", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Results {
    /// Every figure that was compared is the same.
    Identical {
        /// How many there were.
        figures: u64,
    },
    /// None differs by more than rounding could.
    WithinRounding {
        /// How many there were.
        figures: u64,
    },
    /// One does.
    Different {
        /// The first, as a clause.
        difference: String,
    },
    /// The traces cannot tell.
    Unknown {
        /// Why, as a clause.
        reason: &'static str,
    },
}

/// One figure of both runs.
struct Pair {
    step: u64,
    values: [f32; 2],
    /// Their distance, as a share of their size.
    error: f32,
    what: String,
}

#[derive(Default)]
struct Tally {
    pairs: Vec<Pair>,
    has_other_bits: bool,
}

impl Tally {
    /// A figure counts as being at least as great as `scale`.
    fn add(&mut self, step: u64, values @ [old, new]: [f32; 2], scale: f32, what: String) {
        let is_same = old == new || old.is_nan() && new.is_nan();
        let error =
            if is_same { 0.0 } else { ((old - new).abs() / old.abs().max(scale)).min(f32::MAX) };
        self.pairs.push(Pair { step, values, error, what });
    }

    fn verdict(mut self) -> Results {
        self.pairs.sort_by_key(|pair| pair.step);
        let (mut figures, mut greatest) = (0, 0.0_f32);
        for pairs in self.pairs.chunk_by(|a, b| a.step == b.step) {
            if let Some(Pair { step, values, what, .. }) =
                pairs.iter().find(|it| it.error > TOLERANCE)
            {
                let [old, new] = values.map(|it| text::number(it.into()));
                return Results::Different {
                    difference: format!("{what} in step {step} was {old}, and is {new}"),
                };
            }
            figures += pairs.len() as u64;
            greatest = pairs.iter().map(|it| it.error).fold(greatest, f32::max);
            if greatest > GROWING {
                break;
            }
        }
        match figures {
            0 => {
                Results::Unknown { reason: "the traces have no loss, gradient or output in common" }
            }
            _ if greatest > 0.0 || self.has_other_bits => Results::WithinRounding { figures },
            _ => Results::Identical { figures },
        }
    }
}

/// Compares two runs of a program, before a change and after it.
pub fn compare(before: &Training, after: &Training) -> Results {
    let by_name: HashMap<_, _> = after.parameters.iter().rev().map(|it| (&it.name, it)).collect();
    let pairs: Vec<(&Parameter, &Parameter)> = before
        .parameters
        .iter()
        .filter_map(|old| Some((&**old, &***by_name.get(&old.name)?)))
        .collect();
    // This needs no seed.
    let has_stopped = |(old, new): &&(&Parameter, &Parameter)| {
        old.is_trained()
            && old.with_gradient == old.readings
            && new.readings > 1
            && !new.is_trained()
    };
    if let Some((old, _)) = pairs.iter().find(has_stopped) {
        return Results::Different { difference: format!("`{}` is no longer trained", old.name) };
    }
    let initial = || pairs.iter().filter_map(|(old, new)| old.initial.zip(new.initial));
    if initial().next().is_none() {
        return Results::Unknown { reason: "the traces have no weights in common" };
    }
    if initial().any(|(old, new)| old.checksum != new.checksum) {
        return Results::Unknown {
            reason: "the runs start from different weights, so seed them alike",
        };
    }
    let mut tally = Tally::default();
    for (old, new) in before
        .losses
        .iter()
        .zip(&after.losses)
        .filter(|_| before.losses.len() == after.losses.len())
    {
        let scale = old.first.iter().map(|it| it.value.abs()).fold(0.0, f32::max) * NEGLIGIBLE;
        for (old, new) in old.first.iter().zip(&new.first).take(UPDATES) {
            tally.add(old.step, [old.value, new.value], scale, "the loss".to_owned());
        }
    }
    for update in 0..UPDATES {
        let readings = pairs.iter().filter_map(|(old, new)| {
            Some((&old.name, old.kept.get(update)?, new.kept.get(update)?))
        });
        let greatest = readings.clone().filter_map(|(_, old, _)| old.gradient).fold(0.0, f32::max);
        for (name, old, new) in readings {
            let gradients =
                [old, new].map(|it| if it.has_gradient { it.gradient } else { Some(0.0) });
            if let [Some(old_size), Some(new_size)] = gradients {
                tally.add(
                    old.step,
                    [old_size, new_size],
                    greatest * NEGLIGIBLE,
                    format!("the size of the gradient of `{name}`"),
                );
            }
            if let Some((old_size, new_size)) =
                old.change.zip(new.change).filter(|_| old.gradient > Some(greatest * NEGLIGIBLE))
            {
                tally.add(
                    old.step,
                    [old_size, new_size],
                    0.0,
                    format!("the size of the update of `{name}`"),
                );
            }
            tally.has_other_bits |=
                old.weight.map(|it| it.checksum) != new.weight.map(|it| it.checksum);
        }
    }
    if before.optimizers.is_empty() {
        compare_outputs(before, after, &mut tally);
    }
    tally.verdict()
}

/// A change may compute less of a result on purpose, so only its size per element is compared, at
/// the outermost modules.
fn compare_outputs(before: &Training, after: &Training, tally: &mut Tally) {
    for old in before.layers.iter().filter(|layer| layer.parent.is_none()) {
        let Some(new) = after.layer_named(&old.name).map(|it| &after.layers[it]) else { continue };
        let [old_points, new_points] = [old, new].map(|it| it.series(Metric::Activation).points());
        for point in old_points.take(UPDATES) {
            if let Some(other) = new_points.clone().find(|it| it.step == point.step) {
                tally.add(
                    point.step,
                    [point.value, other.value],
                    0.0,
                    format!("the size of the result of `{}`", old.name),
                );
            }
        }
    }
}
