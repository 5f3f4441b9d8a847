//! What the resolver makes of records.

use std::fs;
use std::path::Path;

use dltop_analysis::resolve::{BlockOwner, Context, Event, MemoryChange, ResolvedOp, Resolver};
use dltop_trace::{
    ActivityId, Alloc, Free, Heap, InnerOp, Mark, MarkKind, NameId, Op, OpFlags, OpId, Phase,
    Record, Skipped, StepBegin, StepCause, StepEnd, StepRevision, ThreadId, Timestamp,
};

const TIME: Timestamp = Timestamp(0);

fn op(id: u64, thread: u32) -> Op {
    Op {
        id: OpId(id),
        name: NameId(0),
        thread: ThreadId(thread),
        stack: None,
        scope: None,
        phase: Phase::Forward,
        flags: OpFlags::empty(),
        value: OpId(id).as_value(),
        forward: None,
        inputs: Default::default(),
        outputs: Default::default(),
        start: TIME,
        duration_ns: 100,
    }
}

/// What `pick` makes of each event.
fn resolve<T>(records: &[Record], pick: impl Fn(Event<'_>) -> Option<T>) -> Vec<T> {
    let (mut resolver, mut picked) = (Resolver::default(), Vec::new());
    for record in records {
        resolver.feed(record, &mut |event, _: &Context| picked.extend(pick(event)));
    }
    picked
}

fn ops(records: &[Record]) -> Vec<ResolvedOp> {
    resolve(records, |event| if let Event::Op(op) = event { Some(op.clone()) } else { None })
}

/// A number begins that step, and a word is any other record.
fn step_record(word: &str) -> Record {
    let end = |cause| StepEnd::new(cause, TIME);
    match word {
        "op" => op(1, 0).into(),
        "trained" => end(StepCause::Optimizer).into(),
        "bare" => end(StepCause::BareLoop).into(),
        "abandoned" => end(StepCause::Abandoned).into(),
        "skipped" => Skipped { steps: 5, duration_ns: 50, time: TIME }.into(),
        "named" => StepEnd { activity: Some(ActivityId(3)), ..end(StepCause::Loop) }.into(),
        "withdraw" | "join" => StepRevision { from: 0, joins: word == "join" }.into(),
        "paused" => Mark { thread: ThreadId(0), stack: None, kind: MarkKind::PeerPaused }.into(),
        index => StepBegin { index: index.parse().unwrap(), time: TIME }.into(),
    }
}

#[test]
fn only_whole_steps_of_the_main_loop_count() {
    let cases = [
        ("0 trained 1 trained", "0 1"),
        ("0 bare 1 bare", "0 1"),
        ("0 bare 1 bare 2 trained 1 trained", "0 1 withdrawn 0 1"),
        ("0 trained 1 bare", "0 1"),
        ("0 abandoned 0 trained", "abandoned 0"),
        ("0 1 trained", "abandoned 1"),
        ("trained 7 trained", "abandoned 7"),
        ("0 paused trained 1 trained", "abandoned 1"),
        ("0 op skipped trained", "abandoned counted:5 abandoned"),
        ("skipped 5 op trained", "5"),
        ("op paused skipped", ""),
        // A recorder that names activities takes its own steps back.
        ("0 bare 1 named", "0 1"),
        ("0 bare 1 withdraw named", "0 withdrawn 0"),
        ("0 named 1 named 2 join named 1 named", "0 1 joined:0 0 1"),
    ];
    for (records, expected) in cases {
        let word = |event: Event<'_>| match event {
            Event::StepEnded(step) => Some(step.index.to_string()),
            Event::StepAbandoned => Some("abandoned".to_owned()),
            Event::StepsWithdrawn => Some("withdrawn".to_owned()),
            Event::StepsCounted(counted) => Some(format!("counted:{}", counted.steps)),
            Event::StepsJoined(from) => Some(format!("joined:{from}")),
            _ => None,
        };
        let words = resolve(&records.split(' ').map(step_record).collect::<Vec<_>>(), word);
        assert_eq!(words.join(" "), expected, "{records}");
    }
}

#[test]
fn a_backward_op_has_the_module_of_its_forward_op() {
    let forward = |id, module: Option<u32>| Op { scope: module.map(NameId), ..op(id, 0) };
    let backward = |id, forward: Option<u64>| Op {
        phase: Phase::Backward,
        forward: forward.map(OpId),
        ..op(id, 0)
    };
    // The layers are called from one line, so their stacks cannot tell them apart.
    let cases = [
        (forward(1, Some(10)), Some(10)),
        (forward(2, Some(10)), Some(10)),
        (forward(3, Some(20)), Some(20)),
        (forward(4, None), None),
        (backward(5, None), None),
        (backward(6, Some(4)), None),
        (backward(7, Some(3)), Some(20)),
        (backward(8, None), Some(20)),
        (backward(9, Some(2)), Some(10)),
        (forward(10, None), None),
    ];
    let resolved = ops(&cases.clone().map(|(op, _)| op.into()));
    let modules: Vec<_> = resolved.iter().map(|op| op.scope.map(|scope| scope.0)).collect();
    assert_eq!(modules, cases.map(|(_, module)| module));
}

#[test]
fn self_time_leaves_out_the_children_on_the_same_thread() {
    let inner = |name, thread, depth, duration_ns| InnerOp {
        name: NameId(name),
        thread: ThreadId(thread),
        depth,
        start: TIME,
        duration_ns,
    };
    let children = [inner(1, 0, 2, 10), inner(2, 0, 1, 30), inner(0, 1, 1, 90), inner(3, 0, 1, 20)];
    let records = children.map(Record::from).into_iter().chain([op(1, 0).into(), op(2, 1).into()]);
    let times: Vec<_> =
        ops(&records.collect::<Vec<_>>()).iter().map(|op| (op.self_ns, op.namesake_ns)).collect();
    assert_eq!(times, [(50, None), (10, Some(90))]);
}

#[test]
fn a_block_belongs_to_the_next_op_of_its_thread() {
    let alloc = |thread, block, bytes, from| {
        Record::from(Alloc { thread: ThreadId(thread), block, bytes, from, time: TIME })
    };
    let free = |block, bytes| {
        Record::from(Free { thread: ThreadId(0), block, bytes, to: Heap::System, time: TIME })
    };
    let records = [
        op(1, 0).into(),
        op(2, 1).into(),
        alloc(0, 1, 100, Heap::System),
        alloc(1, 2, 20, Heap::Pool),
        // A thread that runs no op of its own works for the op that ends next.
        alloc(7, 3, 1000, Heap::System),
        free(3, 1000),
        alloc(1, 4, 5000, Heap::Unwatched),
        op(3, 1).into(),
        op(4, 0).into(),
        free(1, 100),
    ];
    let memory = resolve(&records, |it| if let Event::Memory(it) = it { Some(*it) } else { None });
    let levels: Vec<_> = memory.iter().map(|event| event.live_bytes).collect();
    assert_eq!(levels, [Some(100), Some(120), Some(1120), Some(120), None, Some(20)]);
    let last = memory.last().unwrap().change;
    assert!(matches!(last, MemoryChange::Free(_, BlockOwner::Op(OpId(4)))));

    let figures = |op: &ResolvedOp| {
        let memory = &op.memory;
        let workspace = op.workspaces.iter().map(|each| each.bytes).sum();
        [memory.from_system.bytes, memory.held_bytes, memory.bytes_at_peak, workspace]
    };
    let figures: Vec<_> = ops(&records)[2..].iter().map(figures).collect();
    assert_eq!(figures, [[1000, 5020, 1020, 1000], [100, 100, 100, 0]]);
}

#[test]
fn no_other_reader_matches_on_records() {
    fn search(folder: &Path, found: &mut Vec<String>) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                search(&path, found);
            } else if path.extension() == Some("rs".as_ref()) {
                let text = fs::read_to_string(&path).unwrap();
                let code = text.split("#[cfg(test)]").next().unwrap();
                let mut uses = code.split("Record::").skip(1);
                if uses.any(|rest| rest.starts_with(char::is_uppercase)) {
                    found.push(path.to_str().unwrap().rsplit("../").next().unwrap().to_owned());
                }
            }
        }
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut found = Vec::new();
    for reader in ["analysis", "explore", "export", "gate", "report"] {
        search(&root.join("profiler").join(reader).join("src"), &mut found);
    }
    search(&root.join("tui/src"), &mut found);
    found.sort();
    // These rewrite records, with a host's pid or without secrets, and take no meaning from them.
    let rewriters = ["tui/src/source/contained.rs", "tui/src/source/redaction.rs"];
    let resolver = ["profiler/analysis/src/resolve/mod.rs", "profiler/analysis/src/resolve/run.rs"];
    assert_eq!(found, [resolver, rewriters].concat());
}
