//! The table of losses, learning rates and the statistics of layers, with one figure in each row.

use std::io;

use dltop_analysis::Definitions;
use dltop_analysis::resolve::Event;
use dltop_trace::{Parameter, ParameterFlags};

use super::table::{Cell, Table};
use crate::stream::Stream;

pub(super) const COLUMNS: &str = "step:int64 name:text figure:text value:double";

const MAX_PENDING: usize = 1 << 14;

/// `pending` has the parameters of the update that is to come, which names their step.
pub(super) fn push(
    table: &mut Table,
    pending: &mut Vec<Parameter>,
    stream: &Stream,
    event: &Event,
    definitions: &Definitions,
) -> io::Result<()> {
    let mut row = |step: u64, name: &str, figure: &str, value: f64| {
        table.push(row![stream, step, name, figure, value])
    };
    match *event {
        Event::Loss(loss) => {
            let at = definitions.own_location(loss.stack);
            let line = at.map(|at| format!("{}:{}", stream.name(at.file), at.line));
            row(loss.step, &line.unwrap_or_default(), "loss", loss.value.into())?;
        }
        Event::Activation(it) => {
            row(it.step, stream.name(it.layer), "activation_rms", it.measure.rms.into())?;
            row(it.step, stream.name(it.layer), "zeros", it.measure.zeros.into())?;
        }
        Event::Parameter(it)
            if !it.flags.contains(ParameterFlags::INITIAL) && pending.len() < MAX_PENDING =>
        {
            pending.push(*it);
        }
        Event::Update(update) => {
            for (group, &rate) in update.rates.iter().enumerate() {
                row(
                    update.step,
                    &format!("{}.{group}", stream.name(update.optimizer)),
                    "learning_rate",
                    rate.into(),
                )?;
            }
            for it in pending.drain(..) {
                let [weight, gradient] = [it.weight, it.gradient].map(|measure| Some(measure?.rms));
                for (figure, rms) in [
                    ("weight_norm", weight),
                    ("gradient_norm", gradient),
                    ("update_norm", it.change),
                ] {
                    let norm = rms.map(|rms| f64::from(rms) * (it.elements as f64).sqrt());
                    norm.map_or(Ok(()), |norm| {
                        row(update.step, stream.name(it.name), figure, norm)
                    })?;
                }
            }
        }
        _ => {}
    }
    Ok(())
}
