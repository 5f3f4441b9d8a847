//! Kernels and the launches that they are tied to.

use dltop_pytorch_core::{Caller, Event, LaunchedBy, Launches, Name};
use dltop_trace::{Kernel, KernelKind, KernelTiming, NameId, OpId, Phase, Timestamp};

fn run(launches: &mut Launches, correlation: u32) {
    let kernel = Kernel::new(NameId(0), KernelKind::Compute, KernelTiming::Traced);
    launches.ran(correlation, Name::Other("kernel".into()), kernel);
}

/// The op, the other launcher and the time of launch of each kernel that is ready.
fn ready(launches: &mut Launches) -> Vec<(Option<u64>, Option<&'static str>, Option<u64>)> {
    let describe = |event| match event {
        Event::Kernel(_, caller, kernel) => {
            (kernel.op.map(|it| it.0), caller.map(|it| it.name), kernel.launched.map(|it| it.0))
        }
        _ => panic!("no kernel"),
    };
    launches.take_ready().into_iter().map(describe).collect()
}

#[test]
fn a_kernel_waits_for_the_end_of_its_op_and_the_probe_s_own_are_left_out() {
    let mut launches = Launches::default();
    let replay = Caller { name: "replay", stack: None, phase: Phase::Forward };
    launches.begin(1, LaunchedBy::OpenOp, Timestamp(10));
    launches.end(1, Timestamp(12));
    launches.begin(2, LaunchedBy::Code(replay), Timestamp(20));
    launches.begin(3, LaunchedBy::Unrecorded, Timestamp(30));
    [1, 2, 2, 3, 4].into_iter().for_each(|correlation| run(&mut launches, correlation));
    let of_replay = (None, Some("replay"), Some(20));
    assert_eq!(ready(&mut launches), [of_replay, of_replay, (None, None, None)]);
    launches.claim([1].into_iter(), LaunchedBy::Op(OpId(7)));
    assert_eq!(ready(&mut launches), [(Some(7), None, Some(12))]);
    assert_eq!(ready(&mut launches), []);
}
