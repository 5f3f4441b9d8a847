//! The project's configuration, as the commands that watch a run use it.

use std::env;

use dltop_analysis::Options;
use dltop_gate::{Project, Settings};

/// Finds the nearest settings file. A broken one must not prevent watching, so this then returns
/// the defaults and a notice.
pub fn nearest() -> (Settings, Option<String>) {
    match Settings::find(&env::current_dir().unwrap_or_default()) {
        Ok(settings) => (settings, None),
        Err(why) => (Settings::default(), Some(format!("the configuration is left out: {why}"))),
    }
}

pub fn project(settings: &Settings) -> Project {
    Project::around(&env::current_dir().unwrap_or_default(), settings.file.as_deref())
}

pub fn options(settings: &Settings) -> Options {
    let mut options = Options::default();
    options.warm_up_steps = settings.warm_up_steps.unwrap_or(options.warm_up_steps);
    options
}
