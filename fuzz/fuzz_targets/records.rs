//! Any bytes as the records of a chunk. In a file, the checksums would turn nearly all away.
#![no_main]

use dltop_analysis::profile::Granularity;
use dltop_analysis::{Analysis, Options};
use dltop_trace::format::{self, Item};
use dltop_trace::{Process, Role, Capabilities, StreamId};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut options = Options::default();
    options.profile = Granularity::Full;
    let (mut analysis, stream) = (Analysis::new(options), StreamId(1));
    let (command, framework, capabilities) = (Vec::new(), String::new(), Capabilities::all());
    let process = Process {
        pid: 1,
        rank: None,
        role: Role::Main,
        command,
        framework,
        started_unix_ns: 0,
        capabilities,
    };
    analysis.feed(Item::Record(stream, &process.into()));
    format::read_records(bytes, |record| analysis.feed(Item::Record(stream, record)));
    analysis.finish();
    analysis.summary();
});
