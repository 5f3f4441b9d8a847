//! `dltop export --format dot`: the graph of one step.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use dltop_analysis::{Analysis, Summary};
use dltop_explore::{StepView, StoreWriter};
use dltop_trace::Home;
use dltop_trace::format::{self, Decoder};

use crate::cli::Export;

pub fn dot(
    trace: &Path,
    summary: &Summary,
    &Export { at_step, rank, .. }: &Export,
) -> Result<String> {
    let process = match rank {
        Some(rank) => (summary.processes.iter().find(|process| process.rank == Some(rank)))
            .with_context(|| format!("the trace has no rank {rank}"))?,
        None => summary.lead().context("the trace has no op to draw")?,
    };
    let mut writer = StoreWriter::new(&Home::open()?, u64::MAX)?;
    let (mut scanner, mut decoder) = (format::open(trace)?, Decoder::default());
    let mut analysis = Analysis::default();
    while let Some(piece) = scanner.next_piece()? {
        writer.add(&piece, &mut decoder, &mut analysis);
    }
    let (store, stream) = (writer.store(), process.stream);
    store.failure().map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))?;
    let interval =
        at_step.and_then(|step| store.step(stream, step)).or_else(|| store.latest(stream));
    let interval = interval.context("the trace has no op to draw")?;
    if let Some(step) = at_step {
        ensure!(
            interval.step == at_step,
            "step {step} is not recorded; the nearest is {}",
            interval.name()
        );
    }
    Ok(dltop_explore::dot(&StepView::new(store.read(stream, interval.number)?, &process.findings)))
}
