//! The layer beside a program's own layers and filters. Each case runs in a process of its own.

use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dltop_analysis::{Analysis, Summary};
use dltop_runtime::{Generator, Tensor, end_step};
use dltop_trace::format::Decoder;
use dltop_trace::spool::{Follower, SPOOL_VARIABLE, Spool};
use dltop_trace::{HOME_VARIABLE, Home};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

static LOGGED: AtomicUsize = AtomicUsize::new(0);

struct Log;

impl<S: Subscriber> tracing_subscriber::Layer<S> for Log {
    fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
        LOGGED.fetch_add(1, Relaxed);
    }
}

#[inline(never)]
fn helper(input: &Tensor) -> Tensor {
    input.tanh().unwrap()
}

const INNER_LOOP: u32 = line!() + 5;
fn work() {
    let mut generator = Generator::new(0);
    for _ in 0..6 {
        let input = generator.normal(&[64], 1.0).unwrap();
        for _ in 0..3 {
            tracing::info_span!("block").in_scope(|| helper(&input));
            tracing::info!("logged");
            tracing::debug!("not logged");
        }
        end_step();
    }
    assert_eq!(LOGGED.load(Relaxed), 18);
}

/// Runs the calling test again as a watched process, in which this gives `None` after `program`.
fn watch(program: impl FnOnce()) -> Option<Summary> {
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
    while let pieces @ [_, ..] = &follower.poll().unwrap()[..] {
        pieces.iter().for_each(|piece| decoder.decode(piece, |item| analysis.feed(item)));
    }
    analysis.finish();
    Some(analysis.summary())
}

#[test]
fn a_filtered_log_keeps_its_events_and_the_loop_is_found_in_a_caller() {
    let Some(summary) = watch(|| {
        tracing_subscriber::registry()
            .with(Log.with_filter(LevelFilter::INFO))
            .with(dltop_layer::layer())
            .init();
        work();
    }) else {
        return;
    };
    assert!(summary.is_complete() && summary.blind_spots.is_empty());
    let [finding] = &summary.findings[..] else { panic!("{:#?}", summary.findings) };
    assert_eq!(finding.site().place.function.as_deref(), Some("helper"));
    assert_eq!(finding.the_loop().map(|place| place.line), Some(INNER_LOOP));
    assert_eq!((finding.redundant_ops, finding.scope.as_deref()), (2.0, Some("block")));
}

#[test]
fn a_filter_on_the_whole_subscriber_is_named_as_a_blind_spot() {
    let Some(summary) = watch(|| {
        tracing_subscriber::registry()
            .with(LevelFilter::INFO)
            .with(Log)
            .with(dltop_layer::layer())
            .init();
        work();
    }) else {
        return;
    };
    assert!(summary.blind_spots[0].contains("with_filter"));
}
