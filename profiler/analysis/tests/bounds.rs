//! What the analysis holds stops growing, however long a run goes on. Bytes are counted, not sampled.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dltop_analysis::profile::Granularity;
use dltop_analysis::{Analysis, Options};
use dltop_trace::format::Item;
use dltop_trace::{
    Capabilities, End, Input, LayoutId, Name, NameId, Op, OpFlags, OpId, Output, Phase, Process,
    Record, Role, StackId, StepBegin, StepCause, StepEnd, StreamId, TensorFlags, TensorType,
    ThreadId, Timestamp,
};

thread_local!(static HELD_BYTES: Cell<isize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD_BYTES.set(HELD_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

const MAIN: StreamId = StreamId(1);

fn process(number: u64, role: Role) -> Record {
    let (command, framework, pid) = (Vec::new(), String::new(), number as u32);
    Process {
        pid,
        rank: None,
        role,
        command,
        framework,
        started_unix_ns: number,
        capabilities: Capabilities::all(),
    }
    .into()
}

fn op(number: u64) -> Op {
    Op {
        id: OpId(number),
        name: NameId(0),
        thread: ThreadId(0),
        stack: Some(StackId(0)),
        scope: None,
        phase: Phase::Forward,
        flags: OpFlags::empty(),
        value: OpId(number).as_value(),
        forward: None,
        inputs: Default::default(),
        outputs: Default::default(),
        start: Timestamp(0),
        duration_ns: 1,
    }
}

fn step(analysis: &mut Analysis, stream: StreamId, op: Op) {
    let (index, time) = (op.id.0, Timestamp(0));
    let end = StepEnd::new(StepCause::Explicit, time);
    for record in [StepBegin { index, time }.into(), op.into(), end.into()] {
        analysis.feed(Item::Record(stream, &record));
    }
}

/// Goes round `passes` times and then as often again. Gives the bytes that each later pass has added.
fn growth(passes: u64, mut pass: impl FnMut(&mut Analysis, u64)) -> (isize, Analysis) {
    let mut options = Options::default();
    options.profile = Granularity::Full;
    let mut analysis = Analysis::new(options);
    analysis.feed(Item::Record(MAIN, &process(1, Role::Main)));
    analysis.feed(Item::Record(MAIN, &Name { id: NameId(0), text: "add".into() }.into()));
    let [first, second] = [2, passes + 2].map(|start| {
        (start..start + passes).for_each(|number| pass(&mut analysis, number));
        HELD_BYTES.get()
    });
    ((second - first) / passes as isize, analysis)
}

#[test]
fn steps_with_a_new_shape_scope_and_thread_each_add_nothing() {
    let (bytes, analysis) = growth(300_000, |analysis, number| {
        // Each segment numbers its layouts anew.
        let layout = LayoutId(number as u32 % 1000);
        let (shape, strides) = ([number][..].into(), [1][..].into());
        let (dtype, device) = (NameId(0), NameId(0));
        let tensor = TensorType { dtype, element_bytes: 4, device, shape, strides };
        analysis.feed(Item::Record(MAIN, &dltop_trace::Layout { id: layout, tensor }.into()));
        let (producer, flags) = (OpId(0), TensorFlags::empty());
        let input =
            Input { producer, output: 0, value: producer.as_value(), layout, offset: 0, flags };
        let op = Op {
            thread: ThreadId(number as u32),
            scope: Some(NameId(number as u32)),
            inputs: [input][..].into(),
            outputs: [Output { layout, flags }].into(),
            ..op(number)
        };
        step(analysis, MAIN, op);
    });
    assert_eq!(bytes, 0);
    let summary = analysis.summary();
    let lead = summary.lead().unwrap();
    let used: u64 = lead.profile.sites.iter().map(|site| site.measured.calls).sum();
    let by_shape: u64 = lead.profile.shapes.iter().map(|shape| shape.cost.calls).sum();
    assert_eq!([lead.steps, used + 1, by_shape], [600_000; 3]);
}

#[test]
fn a_worker_that_has_gone_leaves_only_its_number() {
    for says_so in [true, false] {
        let (bytes, analysis) = growth(1000, |analysis, number| {
            let stream = StreamId(number);
            analysis.feed(Item::Record(stream, &process(number, Role::Worker)));
            step(analysis, stream, op(1));
            let end = End { failure: None, time: Timestamp(0) };
            if says_so {
                analysis.feed(Item::Record(stream, &end.into()));
            }
            // The first worker lasts.
            step(analysis, StreamId(if says_so { 1 } else { 2 }), op(number));
        });
        let summary = analysis.summary();
        assert!(bytes < 256, "{bytes}");
        assert_eq!((summary.totals.ops, summary.lost_events), (4000, 0));
        assert_eq!(summary.processes.len(), 1 + 128 + if says_so { 0 } else { 512 });
    }
}
