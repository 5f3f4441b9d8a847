//! `dltop dump`: where each thread of a job stands.

use std::process::ExitCode;

use anyhow::Result;

use super::{print, style};
use crate::cli::DumpFormat;
use crate::session::Session;
use crate::source::Glance;

pub fn run(pid: u32, format: DumpFormat) -> Result<ExitCode> {
    let mut session = Session::new(Glance::at(pid)?, None);
    while session.advance()? {}
    let summary = session.summary();
    let picture = summary.picture();
    print(&match format {
        DumpFormat::Text => dltop_report::ranks::dump(&picture, style()) + "\n",
        DumpFormat::Json => {
            let mut json = dltop_report::ranks::standstill_json(&picture);
            // One look is too short to rule a hang out.
            json["hang"] = picture.is_hang.then_some(true).into();
            format!("{json:#}\n")
        }
    })?;
    summary.flaws.iter().for_each(crate::say);
    Ok(ExitCode::SUCCESS)
}
