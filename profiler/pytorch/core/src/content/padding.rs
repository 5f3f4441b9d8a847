//! Measures the padding of a batch, from a mask, from its tokens or from a loss's targets.

use dltop_trace::{Fact, Padding, Scalar};
use serde::Deserialize;

use super::elements::{Elements, Memory};
use crate::tensor::TensorMeta;

/// Shorter sequences and larger batches are not read.
const MIN_LENGTH: u64 = 8;
const MAX_SEQUENCES: u64 = 4096;
const MAX_TARGETS: u64 = 1 << 18;
/// A score this low has been masked. BERT adds only -10,000.
const MASKED_SCORE: f64 = -5e3;
/// The position of a loss's `ignore_index`.
const IGNORED_ARGUMENT: u8 = 4;

/// How an argument shows padding.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum PaddingSign {
    /// A mask of attention, in which `true` lets a key be seen.
    Allowing,
    /// One in which `true` hides it.
    Hiding,
    /// Attention's scores, as they enter a softmax.
    Scores,
    Tokens,
    Targets,
}

impl PaddingSign {
    pub(super) fn is_a_mask(self) -> bool {
        matches!(self, Self::Allowing | Self::Hiding)
    }

    /// Whether a tensor has a shape that this sign can have.
    pub(super) fn suits(self, meta: &TensorMeta) -> bool {
        let is_long = |length| length >= MIN_LENGTH && meta.shape[0] <= MAX_SEQUENCES;
        let is_integer = meta.dtype.name.starts_with('i');
        match (self, &meta.shape[..]) {
            (Self::Targets, _) => {
                is_integer && meta.elements() <= MAX_TARGETS && meta.elements() >= MIN_LENGTH
            }
            (Self::Tokens, &[_, length]) => is_integer && is_long(length),
            (Self::Scores, &[_, .., queries, keys]) => queries == keys && is_long(keys),
            (Self::Allowing | Self::Hiding, &[.., queries, keys]) => {
                let is_by_sequence = self == Self::Hiding && meta.shape.len() == 2;
                (queries == keys || queries == 1 || is_by_sequence) && is_long(keys)
            }
            _ => false,
        }
    }

    pub(super) fn read(
        self,
        tensor: &Elements<'_, impl Memory>,
        scalars: &[(u8, Scalar)],
    ) -> Option<Fact> {
        match self {
            Self::Targets => ignored(tensor, scalars).map(|targets| Fact::Ignored { targets }),
            Self::Tokens => repeated(tensor).map(Fact::Padding),
            _ => self.masked(tensor).map(Fact::Padding),
        }
    }

    /// A position is padding if the first query, the last and its own all leave it out. That tells it
    /// from what a causal mask or a sliding window hides.
    fn masked(self, mask: &Elements<'_, impl Memory>) -> Option<Padding> {
        let shape = &mask.meta.shape;
        let (rank, length) = (shape.len(), *shape.last()?);
        let has_sequences = rank > 2 || self == Self::Hiding;
        let has_queries = shape[rank - 2] == length && (rank > 2 || self != Self::Hiding);
        let keys = mask.stride(rank - 1);
        let queries = if has_queries { mask.stride(rank - 2) } else { 0 };
        let is_bool = mask.meta.dtype.name == "bool";
        let hides = |value: f64| match is_bool {
            true => (value != 0.0) == (self == Self::Hiding),
            false => value <= MASKED_SCORE,
        };
        let mut is_causal = has_queries;
        let used = |sequence| {
            let start = sequence * mask.stride(0);
            let first = mask.line(start, keys, length)?;
            is_causal &= hides(first.at(1));
            let last = mask.line(start + (length - 1) * queries, keys, length)?;
            if !hides(last.at(0)) && !hides(last.at(length - 1)) {
                return Some(length);
            }
            let own = mask.line(start, keys + queries, length)?;
            let is_padding = |&key: &u64| [&own, &last, &first].iter().all(|it| hides(it.at(key)));
            let end = length - (0..length).rev().take_while(is_padding).count() as u64;
            Some(end - (0..end).take_while(is_padding).count() as u64)
        };
        let padding = total(length, (0..if has_sequences { shape[0] } else { 1 }).map(used))?;
        Some(Padding { is_masked: true, is_causal, ..padding })
    }
}

fn repeated(tokens: &Elements<'_, impl Memory>) -> Option<Padding> {
    let [sequences, length] = tokens.meta.shape[..] else { return None };
    let used = |sequence| {
        let run = tokens.line(sequence * tokens.stride(0), tokens.stride(1), length)?.final_run();
        Some(if run == 1 { length } else { length - run })
    };
    total(length, (0..sequences).map(used)).filter(|it| it.used < it.sequences * length)
}

/// `None` if a sequence could not be read, or none has anything in it.
fn total(length: u64, sequences: impl Iterator<Item = Option<u64>>) -> Option<Padding> {
    let mut all =
        Padding { is_masked: false, is_causal: false, length, sequences: 0, longest: 0, used: 0 };
    for used in sequences {
        all.sequences += 1;
        all.longest = all.longest.max(used?);
        all.used += used?;
    }
    (all.used > 0).then_some(all)
}

fn ignored(targets: &Elements<'_, impl Memory>, scalars: &[(u8, Scalar)]) -> Option<u64> {
    let &(_, Scalar::Int(ignored)) = scalars.iter().find(|(at, _)| *at == IGNORED_ARGUMENT)? else {
        return None;
    };
    let (rows, length) = match targets.meta.shape[..] {
        [length] => (1, length),
        [rows, length] => (rows, length),
        _ => return None,
    };
    let stride = targets.stride(targets.meta.shape.len() - 1);
    let count = |row| {
        let line = targets.line(row * targets.stride(0), stride, length)?;
        Some(line.values().filter(|&target| target == ignored as f64).count() as u64)
    };
    (0..rows).map(count).sum()
}
