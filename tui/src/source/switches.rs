//! Reads and switches the optimisations of a running program.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use dltop_analysis::text;
use dltop_trace::Home;
use dltop_trace::control::{Reply, Request};

use super::processes::require_process;

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// Applies `setting` to the process `pid`, if one is given. Returns a line that lists which
/// optimisations are then on and off.
pub fn optimize(pid: u32, setting: Option<&str>) -> Result<String> {
    Ok(describe(&ask(pid, setting)?))
}

fn ask(pid: u32, setting: Option<&str>) -> Result<Vec<(String, bool)>> {
    require_process(pid)?;
    let mut channel = dltop_inject::connect(pid, &Home::open()?).ok().with_context(|| {
        format!("process {pid} has no optimisations to switch: that needs dltop's runtime and dltop_layer::init()")
    })?;
    let request = Request::Optimize { setting: setting.map(str::to_owned) };
    match channel.ask(&request, REPLY_TIMEOUT) {
        Ok(Reply::Optimizing { switches }) => Ok(switches),
        Ok(Reply::Refused { reason }) => bail!("process {pid} cannot switch: {reason}"),
        Ok(_) => bail!("process {pid} gave an answer that this dltop does not know"),
        Err(error) => bail!("process {pid} does not answer: {error}"),
    }
}

fn describe(switches: &[(String, bool)]) -> String {
    let list = |wanted: bool| {
        let names = switches.iter().filter(|(_, on)| *on == wanted).map(|(name, _)| name.as_str());
        names.map(str::to_owned).reduce(|all, name| all + "," + &name).unwrap_or("none".to_owned())
    };
    text::harmless(&format!("on: {}  off: {}", list(true), list(false)))
}
