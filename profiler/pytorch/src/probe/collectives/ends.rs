//! Sees Gloo's work end, by the range that Gloo opens around each piece of it.

use dltop_trace::CollectiveKind;

use super::{CALLING, end};
use crate::probe::lock::lock;
use crate::probe::process::PROBE;
use crate::sys::torch::{Ending, Observer, Starting};

const PREFIX: &[u8] = b"gloo:";

pub struct Ranges;

impl Observer for Ranges {
    fn start(range: &Starting<'_>) {
        let Some((probe, name)) = PROBE.get().zip(range.name().strip_prefix(PREFIX)) else {
            return;
        };
        probe.guarded(|| {
            if let Some(kind) = CollectiveKind::named(&String::from_utf8_lossy(name)) {
                lock(&probe.collectives.ledger).start_work(range.address(), kind, CALLING.get());
            }
        });
    }

    fn end(range: &Ending<'_>) {
        if let Some(probe) = PROBE.get().filter(|_| range.name().starts_with(PREFIX)) {
            probe.guarded(|| end(probe, |ledger| ledger.end_work(range.address())));
        }
    }
}
