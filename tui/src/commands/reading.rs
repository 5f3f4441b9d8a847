//! Analyses saved traces in parallel, with no screen.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use dltop_analysis::{Analysis, Options, Summary};
use dltop_import::{Error, Job, Plan, Progress};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

/// How often the progress bar is redrawn. A shorter read shows no bar.
const REFRESH: Duration = Duration::from_millis(250);

/// Traces that have been opened and checked, but not yet read.
pub struct Traces<'a> {
    paths: &'a [PathBuf],
    plan: Plan,
}

impl<'a> Traces<'a> {
    pub fn open(paths: &'a [PathBuf]) -> Result<Self> {
        Ok(Self { paths, plan: Plan::new(paths)? })
    }

    pub fn summarise(self, options: Options) -> Result<Summary> {
        let Plan { jobs, progress, .. } = self.plan;
        let can_be_read_again = jobs.iter().all(Job::can_be_read_again);
        let read = |job| analyse([job], &progress, options);
        let parts: Result<Vec<_>, _> = with_progress_bar(&progress, || {
            jobs.into_par_iter().with_max_len(1).map(read).collect()
        });
        let mut whole = Analysis::new(options);
        if parts?.into_iter().all(|part| whole.merge(part)) {
            return Ok(whole.summary());
        }
        // Two files hold parts of one process, so they must be read again, one after the other.
        ensure!(can_be_read_again, "two traces hold one process, and one is a pipe: save it first");
        let Plan { jobs, progress, .. } = Plan::new(self.paths)?;
        Ok(with_progress_bar(&progress, || analyse(jobs, &progress, options))?.summary())
    }
}

fn analyse(
    jobs: impl IntoIterator<Item = Job>,
    progress: &Progress,
    options: Options,
) -> Result<Analysis, Error> {
    let mut analysis = Analysis::new(options);
    jobs.into_iter().try_for_each(|job| job.items(progress, &mut |item| analysis.feed(item)))?;
    analysis.finish();
    Ok(analysis)
}

/// Calls `read`, and shows a progress bar meanwhile if standard error is a terminal.
pub fn with_progress_bar<T>(progress: &Progress, read: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return read();
    }
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let bar = ProgressBar::no_length();
            while ended.recv_timeout(REFRESH) == Err(RecvTimeoutError::Timeout) {
                let (done, total) = progress.bytes();
                let layout = match total {
                    Some(_) => "reading {wide_bar} {bytes} of {total_bytes}, {eta} left",
                    None => "reading {spinner} {bytes}",
                };
                if let Ok(style) = ProgressStyle::with_template(layout) {
                    bar.set_style(style);
                }
                bar.update(|state| {
                    state.set_len(total.unwrap_or(u64::MAX));
                    state.set_pos(done);
                });
            }
            bar.finish_and_clear();
        });
        let _running = running;
        read()
    })
}
