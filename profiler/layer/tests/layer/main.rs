//! What dltop makes of Rust programs. Each case runs in a process of its own.

mod composition;
mod deferred;
mod plans;
mod waiting;

use std::env;
use std::process::Command;

use dltop_analysis::{Analysis, Summary};
use dltop_trace::format::{Decoder, Item};
use dltop_trace::spool::{Follower, SPOOL_VARIABLE, Spool};
use dltop_trace::{HOME_VARIABLE, Home, Record};

/// Runs the calling test again as a watched process, in which this gives `None` after `program`.
fn watch(program: impl FnOnce()) -> Option<(Summary, Vec<Record>)> {
    if env::var_os(SPOOL_VARIABLE).is_some() {
        program();
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(&folder.path().join("home")).unwrap();
    let spool = Spool::create(&home).unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    let ran =
        command.env(SPOOL_VARIABLE, spool.path()).env(HOME_VARIABLE, home.path()).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stdout));

    let (mut follower, mut decoder, mut analysis) =
        (Follower::new(spool.path()), Decoder::default(), Analysis::default());
    let mut records = Vec::new();
    let mut take = |item: Item| {
        if let Item::Record(_, record) = item {
            records.push(record.clone());
        }
        analysis.feed(item);
    };
    while let pieces @ [_, ..] = &follower.poll().unwrap()[..] {
        pieces.iter().for_each(|piece| decoder.decode(piece, &mut take));
    }
    analysis.finish();
    Some((analysis.summary(), records))
}
