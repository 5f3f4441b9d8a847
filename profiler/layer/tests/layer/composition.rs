//! The layer beside a program's own layers and filters.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dltop_runtime::{Generator, Tensor, end_step, no_grad};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use crate::watch;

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
            tracing::info_span!("block").in_scope(|| no_grad(|| helper(&input)));
            tracing::info!("logged");
            tracing::debug!("not logged");
        }
        end_step();
    }
    assert_eq!(LOGGED.load(Relaxed), 18);
}

#[test]
fn a_filtered_log_keeps_its_events_and_the_loop_is_found_in_a_caller() {
    let Some((summary, _)) = watch(|| {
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
    assert!(
        !summary.sources.keys().any(|file| file.starts_with("runtime/")),
        "the runtime's frames are not the user's"
    );
    assert_eq!(finding.site().place.function.as_deref(), Some("helper"));
    assert_eq!(finding.the_loop().map(|place| place.line), Some(INNER_LOOP));
    assert_eq!((finding.redundant_ops, finding.scope.as_deref()), (2.0, Some("block")));
}

#[test]
fn a_filter_on_the_whole_subscriber_is_named_as_a_blind_spot() {
    let Some((summary, _)) = watch(|| {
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
