//! On a GPU, a finding's saving is held to a second run of its script, with the waste left out.

use dltop_analysis::{Analysis, Bound, Summary};
use dltop_trace::format::Item;
use dltop_trace::{KernelKind, KernelTiming, OpFlags, TimeKind};

use crate::script::*;

const US: u64 = 1_000;
const TIMINGS: [KernelTiming; 2] = [KernelTiming::Traced, KernelTiming::Events];

/// Runs `step` twelve times on a GPU.
fn run(timing: KernelTiming, step: impl Fn(&Tensor)) -> Summary {
    let script = || {
        on_a_gpu(timing);
        for _ in steps(12) {
            step(&random(&[64, 64]));
        }
    };
    let mut analysis = Analysis::default();
    for (stream, record) in record(file!(), include_str!("gpu.rs"), script) {
        analysis.feed(Item::Record(stream, &record));
    }
    analysis.finish();
    analysis.summary()
}

/// An op that takes the host and the device so many microseconds, and repeats no other.
#[track_caller]
fn work(x: &Tensor, host_us: u64, device_us: u64) {
    op("work", [x])
        .flags(OpFlags::IMPURE)
        .takes(host_us * US)
        .launches(device_us * US)
        .run()
        .print();
}

/// `step` is told whether to be wasteful. The rule's saving must be what that adds to a step, within a
/// quarter of it or a hundredth of the step.
#[track_caller]
fn saves(rule: &str, expected_us: u64, step: impl Fn(&Tensor, bool)) {
    for timing in TIMINGS {
        let [wasteful, mended] =
            [true, false].map(|is_wasteful| run(timing, |x| step(x, is_wasteful)));
        let [slow, fast] = [&wasteful, &mended].map(|it| it.lead().unwrap().step_ns());
        let finding = wasteful.findings.iter().find(|it| it.rule.name() == rule).expect(rule);
        let is_near =
            |ns: f64| (ns - (slow - fast)).abs() <= ((slow - fast) / 4.0).max(slow / 100.0);
        assert!(is_near((expected_us * US) as f64), "{timing:?}: from {slow} to {fast}");
        assert!(is_near(finding.paid_ns), "{timing:?}: {} for {}", finding.paid_ns, slow - fast);
        assert!(is_near(finding.share * slow), "{timing:?}: {} of {slow}", finding.share);
    }
}

#[test]
fn input_costs_only_what_the_device_does_not_hide() {
    for (device_ms, saved_ms) in [(50, 0), (20, 15), (1, 34)] {
        saves("input-wait", saved_ms * 1000, |x, waits| {
            wait_for_batch(if waits { 35 * MS } else { 1 });
            synchronize();
            work(x, 20, device_ms * 1000);
        });
    }
}

#[test]
fn a_read_of_the_loss_exposes_the_input_and_not_the_python_before_it() {
    let step = |x: &Tensor, waits: bool, runs_python: bool| {
        wait_for_batch(if waits { 30 * MS } else { 1 });
        work(x, 20, 40_000);
        spend(TimeKind::Python, if runs_python { 20 } else { 0 });
        synchronize();
    };
    saves("input-wait", 30_000, |x, waits| step(x, waits, true));
    saves("python-time", 0, |x, runs_python| step(x, true, runs_python));
}

#[test]
fn python_costs_what_outlasts_the_queue_even_if_that_runs_dry_later() {
    saves("python-time", 15_000, |x, runs_python| {
        work(x, 20, 25_000);
        spend(TimeKind::Python, if runs_python { 20 } else { 0 });
        work(x, 20_000, 100);
        synchronize();
    });
}

#[test]
fn a_repeat_costs_its_kernel_or_its_launch_whichever_holds_the_step_up() {
    // The repeat's times on the host and the device, and then those of the work that follows it.
    for (repeat, rest, saved_us) in [
        ((20, 5_000), (20, 10_000), 15_000),
        ((1_000, 2), (10_000, 2), 3_000),
        ((20, 2_000), (30_000, 2), 60),
        ((20, 5_000), (12_000, 2), 8_000),
    ] {
        saves("repeated-op", saved_us, |x, repeats| {
            for _ in 0..if repeats { 4 } else { 1 } {
                op("cos", [x]).takes(repeat.0 * US).launches(repeat.1 * US).run().print();
            }
            work(x, rest.0, rest.1);
            synchronize();
        });
    }
}

#[test]
fn a_step_lasts_as_long_as_its_kernels_though_the_host_never_waits() {
    saves("repeated-op", 10_000, |x, repeats| {
        for _ in 0..if repeats { 3 } else { 1 } {
            op("cos", [x]).takes(20 * US).launches(5 * MS).run().print();
        }
    });
}

#[test]
fn the_recorder_s_own_waits_change_no_figure() {
    let figures = |is_read: bool| {
        let summary = run(KernelTiming::Events, |x| {
            for _ in 0..3 {
                op("cos", [x]).takes(20 * US).launches(5 * MS).run().print();
                is_read.then(recorder_waits);
                spend(TimeKind::Python, 3);
            }
            synchronize();
        });
        let time = summary.lead().unwrap().device_time().unwrap();
        let costs = summary.findings.iter().map(|it| (it.rule.name(), (it.share * 20.0).round()));
        (time.per_step(time.duration_ns).round(), Vec::from_iter(costs))
    };
    assert_eq!(figures(true), figures(false));
}

#[test]
fn waits_in_a_loop_cost_the_gaps_that_they_open_and_not_their_length() {
    for (name, flags) in [("item", OpFlags::HOST_READ), ("nonzero", OpFlags::INFORMATIVE)] {
        saves("host-sync", 10_000, |x, waits| {
            for pass in 0..20 {
                let y = op("norm", [x]).scalar(pass.into()).takes(500 * US).launches(2 * MS).run();
                let read = op(name, [&y]).flags(flags).takes(10 * US).launches(2 * US);
                if waits { read.waits().run_for_effect() } else { y.print() }
            }
            synchronize();
        });
    }
}

#[test]
fn the_verdict_names_what_holds_the_step_up_and_events_do_not_guess() {
    use Bound::*;
    let cases: [(fn(&Tensor), _, _); 7] = [
        (|x| work(x, 20, 5_000), Some(Device), Some(Device)),
        (|x| (0..50).for_each(|_| work(x, 20, 2)), Some(Launch), Some(Launch)),
        (|x| (wait_for_batch(9 * MS), work(x, 20, 1_000)).1, Some(Input), Some(Input)),
        (|x| (spend(TimeKind::Python, 9), work(x, 20, 1_000)).1, Some(Host), Some(Host)),
        (
            |x| (launch_outside_ops(KernelKind::Compute, 9 * MS), work(x, 20, 2)).1,
            Some(Device),
            Some(Device),
        ),
        (
            |x| (launch_outside_ops(KernelKind::Communication, 9 * MS), work(x, 20, 2)).1,
            Some(Communication),
            Some(Device),
        ),
        (
            |x| {
                launch_outside_ops(KernelKind::Compute, 9 * MS);
                spend(TimeKind::Python, 8);
                work(x, 20, 2);
            },
            Some(Device),
            None,
        ),
    ];
    for (number, (step, if_traced, with_events)) in cases.into_iter().enumerate() {
        for (timing, expected) in TIMINGS.into_iter().zip([if_traced, with_events]) {
            let summary = run(timing, |x| (step(x), synchronize()).1);
            let process = summary.lead().unwrap();
            assert_eq!(process.bound(), expected, "case {number}, {timing:?}");
            assert_eq!(
                process.device_time().unwrap().traced().is_some(),
                timing == KernelTiming::Traced
            );
        }
    }
}
