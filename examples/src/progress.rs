//! Counts an example's steps, and prints how it is doing.

use std::io::{self, Write};

use dltop_runtime::Device;

use crate::{Failure, Options};

pub struct Progress {
    figure: &'static str,
    latest: f32,
    done: u64,
    steps: Option<u64>,
}

impl Progress {
    /// `figure` names the number that each step reports.
    pub fn new(figure: &'static str, options: &Options) -> Self {
        Self { figure, latest: f32::NAN, done: 0, steps: options.steps }
    }

    pub fn has_more_steps(&self) -> bool {
        self.steps.is_none_or(|steps| self.done < steps)
    }

    /// Counts a step.
    pub fn report(&mut self, value: f32) -> io::Result<()> {
        dltop_runtime::metric(self.figure, value);
        if self.done.is_multiple_of(50) {
            writeln!(io::stdout(), "step {:>5}  {} {value:.4}", self.done, self.figure)?;
        }
        (self.latest, self.done) = (value, self.done + 1);
        Ok(())
    }

    pub fn finish(self) -> Result<(), Failure> {
        Device::current().synchronize()?;
        Ok(writeln!(io::stdout(), "final {} {:.6}", self.figure, self.latest)?)
    }
}
