//! Programs with `tracing` spans of their own, which tests watch by starting their binary again.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use dltop_runtime::{Generator, end_step};
use tracing::{Instrument, Span, info_span, trace_span};

pub const SOURCE: &str = include_str!("spans.rs");

fn work() {
    thread::sleep(Duration::from_micros(200));
}

/// As in candle's models, a layer makes its spans as it loads.
struct Block {
    whole: Span,
    linear: Span,
}

impl Block {
    fn load() -> Self {
        let whole = trace_span!("block"); // the block
        let linear = trace_span!("linear"); // its projection
        Self { whole, linear }
    }

    fn forward(&self) {
        let _entered = self.whole.enter();
        work();
        self.linear.in_scope(work);
        self.linear.in_scope(work);
    }
}

fn model(tokens: usize) {
    let blocks = [Block::load(), Block::load(), Block::load()];
    let head = trace_span!("linear"); // the head
    for token in 0..tokens {
        blocks.iter().for_each(Block::forward);
        head.in_scope(work);
        println!("token {token}");
    }
}

fn named() {
    let _all = info_span!("train").entered();
    for step in 0..5 {
        let _step = info_span!("step").entered();
        thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| info_span!("shard").in_scope(work));
            }
        });
        dltop_runtime::metric("loss", step);
    }
}

fn layers() {
    info_span!("embed").in_scope(work);
    (0..4).for_each(|_| info_span!("layer").in_scope(work));
}

/// Each is polled three times, and entered once more as it is dropped.
fn futures() {
    for _ in 0..5 {
        let mut polls = 0..2;
        let waits = poll_fn(|_| polls.next().map_or(Poll::Ready(()), |_| Poll::Pending));
        let mut step = pin!(waits.instrument(info_span!("step")));
        while step.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            info_span!("other task").in_scope(work);
        }
    }
}

fn recurse(depth: usize) {
    let _entered = info_span!("walk").entered();
    if depth > 1 {
        recurse(depth - 1);
    }
}

fn on_the_runtime(sets_up: bool) {
    (0..3).filter(|_| sets_up).for_each(|_| info_span!("step").in_scope(work));
    let mut generator = Generator::new(0);
    for _ in 0..4 {
        let _entered = info_span!("model").entered();
        let input = generator.normal(&[64], 1.0).unwrap();
        for _ in 0..3 {
            input.tanh().unwrap().to_vec::<f32>().unwrap();
        }
        end_step();
    }
}

/// The command line that runs a case.
pub fn command(case: &str) -> String {
    let tests = std::env::current_exe().unwrap();
    let test = "spans::programs::program";
    format!("env CASE={case} {} --exact {test} --ignored --nocapture", tests.display())
}

#[test]
#[ignore = "it is the program that other tests watch"]
fn program() {
    let Ok(case) = std::env::var("CASE") else { return };
    dltop_layer::init();
    match &*case {
        "model" => model(6),
        "endless" => model(usize::MAX),
        "named" => named(),
        "kept" => {
            let step = info_span!("step");
            (0..7).for_each(|_| step.in_scope(layers));
        }
        "layers" => (0..7).for_each(|_| layers()),
        "evaluated" => {
            info_span!("evaluate").in_scope(work);
            (0..7).for_each(|_| info_span!("forward").in_scope(layers));
        }
        "loaded" => {
            (0..3).for_each(|_| info_span!("load").in_scope(work));
            (0..9).for_each(|_| info_span!("forward").in_scope(layers));
        }
        "once" => info_span!("main").in_scope(layers),
        "futures" => futures(),
        "deep" => recurse(200),
        "crossed" => {
            let (first, second) = (info_span!("first").entered(), info_span!("second").entered());
            drop((first, second));
            info_span!("third").in_scope(|| std::process::exit(0));
        }
        "runtime" => on_the_runtime(false),
        "late-runtime" => on_the_runtime(true),
        _ => {}
    }
}
