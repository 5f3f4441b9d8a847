//! Whether two runs computed the same.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::log::{Kind, Log, Rank, Value};

/// Rounding may change a value by this many of its type's epsilons, and by at most the second of its norm.
const ROUNDING: f64 = 1000.0;
const MAX_ROUNDING: f64 = 0.02;
/// A weight or its moving average moves little, so its error is also held to this share of how far it has moved,
/// unless that is under so many epsilons.
const SHARE_OF_MOVEMENT: f64 = 0.02;
const ALWAYS_ROUNDING: f64 = 8.0;
/// A line of output with one of these words gives a time, which a patch is meant to change.
const WORDS_OF_TIME: [&str; 14] = [
    "s",
    "ms",
    "us",
    "sec",
    "secs",
    "second",
    "seconds",
    "min",
    "time",
    "elapsed",
    "took",
    "eta",
    "fps",
    "throughput",
];

/// How near two runs' results are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// They have the same bits.
    Identical,
    /// They are equal within rounding.
    WithinRounding,
    /// They are not.
    Different,
}

/// The outcome of comparing two runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// That of the value which differs most.
    pub verdict: Verdict,
    /// How many tensors were compared.
    pub tensors: usize,
    /// The greatest error, as a share of its value's norm.
    pub error: f64,
    /// Where the runs first differ.
    pub difference: Option<String>,
}

/// The variables that a patch changes on purpose.
#[derive(Clone, Debug, Default)]
pub struct Exempt {
    /// For good.
    pub dropped: Vec<String>,
    /// Until the loop has ended.
    pub deferred: Vec<String>,
}

/// The original's results, less those in which it differs from itself.
pub struct Reference {
    log: Log,
    /// Such as a buffer that is not initialised.
    unsteady: BTreeSet<String>,
    steady_lines: Vec<bool>,
}

impl Reference {
    /// From two runs of the original. The error says why they can vouch for no patch.
    pub fn new(first: Log, second: &Log) -> Result<Self, String> {
        let steady_lines = first
            .stdout
            .lines()
            .zip(second.stdout.lines())
            .map(|(a, b)| a == b && !gives_a_time(a));
        let mut reference =
            Self { steady_lines: steady_lines.collect(), log: first, unsteady: BTreeSet::new() };
        let mut unsteady = BTreeSet::new();
        reference.each_pair(second, &Exempt::default(), |_, value, verdict, _| {
            if value.kind == Kind::Variable && verdict == Verdict::Different
                || value.kind == Kind::Number && verdict != Verdict::Identical
            {
                unsteady.insert(value.name.clone());
            }
        });
        reference.unsteady = unsteady;
        match reference.compare(second, &Exempt::default()) {
            Comparison { difference: Some(difference), .. } => {
                Err(format!("the program differs from itself though it is seeded: {difference}"))
            }
            // The random state alone proves nothing.
            Comparison { tensors, .. } if tensors <= second.steps() + 2 => {
                Err("no result of the program can be seen".to_owned())
            }
            _ => Ok(reference),
        }
    }

    /// The tensors that differ from run to run, and so are not compared.
    pub fn unsteady(&self) -> impl Iterator<Item = &str> {
        let values = self.log.ranks.values().flat_map(|rank| rank.values.values().flatten());
        let tensors = values.filter(|it| it.kind == Kind::Variable).map(|it| it.name.as_str());
        BTreeSet::from_iter(tensors.filter(|&name| self.unsteady.contains(name))).into_iter()
    }

    /// Whether the original came to its own end, so that what follows its loop is compared too.
    pub fn has_ended(&self) -> bool {
        self.log.ranks.values().all(|rank| rank.has_ended)
    }

    /// Compares another run with the original.
    pub fn compare(&self, other: &Log, exempt: &Exempt) -> Comparison {
        let mut result =
            Comparison { verdict: Verdict::Identical, tensors: 0, error: 0.0, difference: None };
        let (steps, own_steps) = (other.steps(), self.log.steps());
        if steps != own_steps || other.ranks.len() != self.log.ranks.len() {
            result.difference = Some(format!("it makes {steps} steps, and not {own_steps}"));
        }
        self.each_pair(other, exempt, |step, value, verdict, error| {
            result.tensors += 1;
            result.verdict = result.verdict.max(verdict);
            result.error = result.error.max(error);
            if verdict == Verdict::Different && result.difference.is_none() {
                let name = if value.name.contains(' ') {
                    value.name.clone()
                } else {
                    format!("`{}`", value.name)
                };
                let when = if step > own_steps as u64 {
                    "after the loop".to_owned()
                } else {
                    format!("in step {step}")
                };
                result.difference = Some(format!("{name} differs {when}"));
            }
        });
        let mut ranks = self.log.ranks.values().zip(other.ranks.values());
        if let Some(step) = ranks.find_map(|(own, other)| first_lost_read(own, other)) {
            let lost =
                || format!("it does not read a value that the original reads in step {step}");
            result.difference.get_or_insert_with(lost);
        }
        // Ranks print in any order.
        if self.log.ranks.len() == 1 {
            let lines = self.log.stdout.lines().zip(other.stdout.lines()).zip(&self.steady_lines);
            for ((own, new), _) in lines.filter(|((own, new), is_steady)| **is_steady && own != new)
            {
                result.verdict = result.verdict.max(Verdict::WithinRounding);
                if !are_alike(own, new) && result.difference.is_none() {
                    result.difference = Some(format!("it prints {new:?}, and not {own:?}"));
                }
            }
        }
        if result.difference.is_some() {
            result.verdict = Verdict::Different;
        }
        result
    }

    /// Judges each value of `other` that the original has too.
    fn each_pair(
        &self,
        other: &Log,
        exempt: &Exempt,
        mut judge: impl FnMut(u64, &Value, Verdict, f64),
    ) {
        for (own, other) in self.log.ranks.values().zip(other.ranks.values()) {
            let mut first = BTreeMap::new();
            for value in own.values.values().flatten() {
                first.entry(&*value.name).or_insert(value);
            }
            for (&step, values) in &other.values {
                let known = by_name(own, step);
                let usual_movement = usual_movement(own.values.get(&step), &first);
                let is_in_the_loop = step <= own.step_ns.len() as u64;
                let names = |list: &[String], value: &Value| {
                    matches!(value.kind, Kind::Variable | Kind::Number)
                        && value
                            .name
                            .split(['.', '[', ']', '\''])
                            .any(|part| list.iter().any(|it| it == part))
                };
                for value in values.iter().filter(|it| step > 0 || it.kind != Kind::Read) {
                    if self.unsteady.contains(&value.name)
                        || names(&exempt.dropped, value)
                        || is_in_the_loop && names(&exempt.deferred, value)
                    {
                        continue;
                    }
                    let mut candidates = known.get(&*value.name).cloned().unwrap_or_default();
                    if value.kind >= Kind::Output {
                        // A patch may slice a model's input, or move a call above the loop.
                        candidates
                            .retain(|it| it.shape == value.shape && !own.crowded.contains(&step));
                    }
                    let each = candidates.iter().map(|own| {
                        let start = first[&*own.name];
                        match distance(own, value, start) {
                            (Verdict::Different, _)
                                if is_noise(own, value, start, usual_movement) =>
                            {
                                (Verdict::WithinRounding, 0.0)
                            }
                            found => found,
                        }
                    });
                    if let Some((verdict, error)) =
                        each.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))
                    {
                        judge(step, value, verdict, error);
                    }
                }
            }
        }
    }
}

/// The first step in which the original reads a value that the other run has not read by then.
/// A patch may move a read above the loop or cache it, but what was read is still needed.
fn first_lost_read(own: &Rank, other: &Rank) -> Option<u64> {
    let reads = |rank, step| {
        let values = BTreeMap::<u64, Vec<Value>>::get(rank, &step).into_iter().flatten();
        values.filter(|value| value.kind == Kind::Read)
    };
    let (mut known, last) = (BTreeSet::new(), *other.values.keys().next_back()?);
    for step in (0..=last).take_while(|step| !other.crowded.contains(step)) {
        known.extend(reads(&other.values, step).map(|value| value.checksum));
        let is_lost = |value: &Value| {
            let is_near = |new| distance(value, new, value).0 != Verdict::Different;
            !known.contains(&value.checksum) && !reads(&other.values, step).any(is_near)
        };
        // Step 0 is the set-up. What follows the loop is cut off by the clock.
        if (1..=own.step_ns.len() as u64).contains(&step) && reads(&own.values, step).any(is_lost) {
            return Some(step);
        }
    }
    None
}

fn by_name(rank: &Rank, step: u64) -> BTreeMap<&str, Vec<&Value>> {
    let mut named = BTreeMap::<_, Vec<_>>::new();
    for value in rank.values.get(&step).into_iter().flatten() {
        named.entry(&*value.name).or_default().push(value);
    }
    named
}

/// `start` is the original's first value of the same name.
fn distance(own: &Value, new: &Value, start: &Value) -> (Verdict, f64) {
    if own.shape == new.shape && own.checksum == new.checksum {
        return (Verdict::Identical, 0.0);
    }
    let norm = own.norm.max(f64::MIN_POSITIVE);
    let error = apart(own, new).max((own.norm - new.norm).abs()) / norm;
    let mut allowed = (ROUNDING * own.epsilon).min(MAX_ROUNDING);
    // A variable that has not changed may be a result that is computed anew, with its rounding.
    if own.kind == Kind::State || own.kind == Kind::Variable && own.checksum != start.checksum {
        allowed = allowed
            .min((SHARE_OF_MOVEMENT * apart(own, start) / norm).max(ALWAYS_ROUNDING * own.epsilon));
    }
    let is_near = own.shape == new.shape && own.epsilon > 0.0 && error <= allowed;
    (if is_near { Verdict::WithinRounding } else { Verdict::Different }, error)
}

/// Each sum has weights of about 1, so that it differs by about the norm of the difference.
fn apart(a: &Value, b: &Value) -> f64 {
    (a.sums.iter().zip(b.sums).map(|(a, b)| (a - b).powi(2)).sum::<f64>() / 3.0).sqrt()
}

fn apart_per_element(a: &Value, b: &Value) -> f64 {
    apart(a, b) / (a.shape.iter().product::<u64>().max(1) as f64).sqrt()
}

/// How far an element of the median weight has moved since its `first` value.
fn usual_movement(values: Option<&Vec<Value>>, first: &BTreeMap<&str, &Value>) -> f64 {
    let weights =
        values.into_iter().flatten().filter(|it| it.kind == Kind::State && it.epsilon > 0.0);
    let mut moved = Vec::from_iter(weights.map(|it| apart_per_element(it, first[&*it.name])));
    moved.retain(|&it| it > 0.0);
    moved.sort_by(f64::total_cmp);
    moved.get(moved.len() / 2).copied().unwrap_or(0.0)
}

/// A bias before a softmax or a normalisation has no true gradient, and Adam magnifies the rounding
/// that takes its place. It then moves in both runs, but by little beside the other weights.
fn is_noise(own: &Value, new: &Value, start: &Value, usual_movement: f64) -> bool {
    own.kind == Kind::State
        && own.epsilon > 0.0
        && own.shape.len() == 1
        && own.shape == new.shape
        && [own, new].iter().all(|it| it.checksum != start.checksum)
        && apart_per_element(own, new) <= SHARE_OF_MOVEMENT * usual_movement
}

fn gives_a_time(line: &str) -> bool {
    let line = line.to_lowercase();
    line.split(|it: char| !it.is_alphabetic()).any(|word| WORDS_OF_TIME.contains(&word))
}

/// Whether two lines differ only in their numbers, by no more than the last digit printed or a ten-thousandth.
fn are_alike(own: &str, new: &str) -> bool {
    let pieces = |line| str::split(line, |it: char| !(it.is_alphanumeric() || ".-+".contains(it)));
    let is_near =
        |(a, b): (&str, &str)| match (a.parse::<f64>(), b.parse::<f64>(), a.split_once('.')) {
            (Ok(x), Ok(y), Some((_, digits))) => {
                let last_digit =
                    if digits.contains('e') { 0.0 } else { 0.1_f64.powi(digits.len() as i32) };
                (x - y).abs() <= (1.5 * last_digit).max(1e-4 * x.abs())
            }
            _ => a == b,
        };
    pieces(own).count() == pieces(new).count() && pieces(own).zip(pieces(new)).all(is_near)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run whose one weight has these values, and has a norm of 100.
    fn log(weights: &[f64], stdout: &str) -> Log {
        let mut text = String::new();
        for (step, weight) in weights.iter().enumerate() {
            text += &format!("{{\"step\": {step}, \"ended_ns\": 1, \"began_ns\": 0}}\n");
            for name in ["a", "b"] {
                let value = serde_json::json!({
                    "step": step, "kind": "state", "name": name, "shape": [9], "norm": 100, "epsilon": 1.2e-7,
                    "checksum": (weight.to_bits() >> 24) as u32, "sums": [weight, weight, weight],
                });
                text += &format!("{value}\n");
            }
        }
        let mut log = Log::default();
        log.ranks.insert("0".to_owned(), Rank::read(&text));
        log.stdout = stdout.to_owned();
        log
    }

    #[test]
    fn a_weight_that_stops_moving_is_no_rounding() {
        let (weights, printed) = ([1.0, 1.001, 1.002], "loss 0.1235\ntook 3 s\n");
        let reference = Reference::new(log(&weights, printed), &log(&weights, printed)).unwrap();
        for (weights, stdout, verdict) in [
            (&weights[..], "loss 0.1235\ntook 1 s\n", Verdict::Identical),
            (&[1.0, 1.00101, 1.00202], "loss 0.1234\n", Verdict::WithinRounding),
            (&[1.0, 1.0, 1.0], printed, Verdict::Different),
            (&weights[..2], printed, Verdict::Different),
            (&weights[..], "loss 0.1335\n", Verdict::Different),
        ] {
            let found = reference.compare(&log(weights, stdout), &Exempt::default());
            assert_eq!(found.verdict, verdict, "{weights:?} {stdout}");
        }
        let refusal = Reference::new(log(&weights, ""), &log(&[1.0, 2.0, 3.0], "")).err().unwrap();
        assert!(refusal.contains("`a` differs in step 1"), "{refusal}");
    }
}
