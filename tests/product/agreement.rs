//! The report, the screens, `diff` and every export say the same of each stored trace.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeFrom;
use std::process::Command;

use dltop_analysis::profile::Granularity;
use dltop_analysis::resolve::{Context, Event};
use dltop_analysis::{Analysis, Options, ProcessSummary, StepTrace};
use dltop_explore::StoreWriter;
use dltop_trace::Home;
use dltop_trace::format::{self, Decoder, Piece};
use serde_json::{Value, json};

use crate::exporting::READERS;
use crate::support::{Ran, Sandbox, in_repository, line_of, list};
use crate::terminal::Terminal;

/// The calls and the nanoseconds of the top-level ops in each module.
type Modules = BTreeMap<String, [u64; 2]>;

/// What one reader says of the leading process.
#[derive(Debug, Default, PartialEq)]
struct Figures {
    steps: Vec<u64>,
    peak_bytes: u64,
    modules: Modules,
}

impl Figures {
    fn count(&mut self, module: Option<&str>, calls: u64, duration_ns: u64) {
        if let Some(module) = module {
            let [all_calls, all_ns] = self.modules.entry(module.to_owned()).or_default();
            *all_calls += calls;
            *all_ns += duration_ns;
        }
    }
}

#[test]
fn all_readers_agree_on_steps_peak_memory_and_modules() {
    let paths = fs::read_dir(in_repository("traces")).unwrap().map(|entry| entry.unwrap().path());
    let traces: Vec<_> =
        paths.filter(|path| path.extension() == Some("dltrace".as_ref())).collect();
    assert!(traces.len() >= 12);
    for path in traces {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let sandbox = Sandbox::with_trace(name);
        let (lead, intervals) = analyse(&sandbox);
        // The figures below need memory, every step's ops, and only the first step as warm-up.
        let has_tests = lead.activities.iter().any(|it| it.test.is_some());
        if lead.peak_bytes.is_none() || lead.is_sampled || has_tests {
            continue;
        }
        let expected = of_summary(&lead);

        let report = sandbox.report("t.dltrace");
        let reported = [&report["steps"], &report["processes"][0]["peak_bytes"]];
        assert_eq!(json!(reported), json!([expected.steps.len(), expected.peak_bytes]), "{name}");
        assert_eq!(of_store(&intervals, None), expected, "{name}: the store");
        assert_eq!(of_chrome(&sandbox, &lead), expected, "{name}: chrome");
        assert_eq!(of_parquet(&sandbox, &lead), expected, "{name}: parquet");

        let folded = sandbox.run("dltop export --format folded -o - t.dltrace").exits(0).out;
        let self_times = self_times(&sandbox, &lead);
        assert!(self_times.keys().eq(expected.modules.keys()), "{name}");
        for (module, self_ns) in self_times {
            assert_eq!(folded_ns(&folded, &lead, &module), self_ns, "{name}: folded {module}");
        }
        let measured = Figures { steps: Vec::new(), ..of_store(&intervals, Some(1..)) };
        assert_eq!(of_diff(&sandbox, &lead), measured, "{name}: diff");

        let draw = |step| format!("dltop export --format dot --at-step {step} -o - t.dltrace");
        let count = expected.steps.len();
        sandbox.run(&draw(count)).refuses(&format!("the nearest is step {}", count - 1));
    }
}

#[test]
fn a_set_up_loop_is_no_step_and_a_layer_keeps_its_backward_time() {
    let sandbox = Sandbox::with_trace("epochs");
    assert_eq!(of_summary(&analyse(&sandbox).0).steps, [0, 1, 2, 3, 4, 5, 6, 7]);
    sandbox.run("dltop export --format dot --at-step 0 -o - t.dltrace").exits(0).prints("backward");

    let (_, intervals) = analyse(&Sandbox::with_trace("decoder"));
    let mut pairs = Vec::new();
    for (_, step) in &intervals {
        let forward = |at: usize| &step.ops[at].module;
        let ops = step.ops[step.own()].iter();
        pairs.extend(ops.filter_map(|op| Some((&op.module, forward(op.forward_position?)))));
    }
    assert!(pairs.iter().filter(|(module, _)| module.is_some()).count() > 100);
    assert!(pairs.iter().all(|(backward, forward)| backward == forward));
}

#[test]
fn steps_that_are_joined_are_one_for_every_reader_and_for_the_rules() {
    let (sandbox, source) = Sandbox::with_program("prompts.py");
    sandbox.run("dltop record -o t.dltrace -- python prompts.py").exits(0);
    let (lead, intervals) = analyse(&sandbox);
    let expected = of_summary(&lead);
    assert_eq!(expected.steps, [0, 1, 2]);
    assert_eq!(of_store(&intervals, None), expected);
    assert_eq!(of_chrome(&sandbox, &lead), expected);
    assert_eq!(of_parquet(&sandbox, &lead), expected);
    let ops = intervals.iter().filter(|(step, _)| step.is_some()).map(|(_, it)| it.own().len());
    let ops = Vec::from_iter(ops);
    assert_eq!(ops, [ops[2]; 3]);

    // That needs three whole steps.
    let [finding] = &lead.findings[..] else { panic!("{:?}", lead.findings) };
    assert_eq!((finding.rule.name(), finding.redundant_ops), ("step-invariant", 8.0));
    assert_eq!(finding.site().place.line as usize, line_of(&source, "# the same"));
}

fn pieces(sandbox: &Sandbox) -> impl Iterator<Item = Piece> {
    let mut scanner = format::open(&sandbox.path("t.dltrace")).unwrap();
    std::iter::from_fn(move || scanner.next_piece().unwrap())
}

/// The leading process as the screens have it, and each of its intervals with its step.
fn analyse(sandbox: &Sandbox) -> (ProcessSummary, Vec<(Option<u64>, StepTrace)>) {
    let mut options = Options::default();
    options.profile = Granularity::Full;
    let mut analysis = Analysis::new(options);
    let mut writer = StoreWriter::new(&Home::at(&sandbox.home()).unwrap(), u64::MAX).unwrap();
    let mut decoder = Decoder::default();
    for piece in pieces(sandbox) {
        writer.add(&piece, &mut decoder, &mut analysis);
    }
    analysis.finish();
    let lead = analysis.summary().lead().unwrap().clone();
    let store = writer.store();
    let intervals = store.with_intervals(lead.stream, Clone::clone).into_iter();
    let read = intervals.map(|each| (each.step, store.read(lead.stream, each.number).unwrap()));
    let read = read.collect();
    (lead, read)
}

fn of_summary(lead: &ProcessSummary) -> Figures {
    let mut figures = Figures {
        steps: lead.timeline.iter().map(|step| step.index).collect(),
        peak_bytes: lead.peak_bytes.unwrap(),
        ..Figures::default()
    };
    for site in &lead.profile.sites {
        figures.count(site.scope.as_deref(), site.cost.calls, site.cost.total_ns);
    }
    figures
}

fn of_store(intervals: &[(Option<u64>, StepTrace)], only: Option<RangeFrom<u64>>) -> Figures {
    let mut figures = Figures::default();
    for (step, trace) in intervals {
        if only.as_ref().is_some_and(|only| !step.is_some_and(|step| only.contains(&step))) {
            continue;
        }
        figures.steps.extend(step);
        let levels = trace.memory.iter().map(|&(_, bytes)| bytes);
        figures.peak_bytes = levels.fold(figures.peak_bytes, u64::max);
        for op in &trace.ops[trace.own()] {
            figures.count(op.module.as_deref(), 1, op.duration_ns);
        }
    }
    figures
}

fn title(process: &ProcessSummary) -> String {
    process.rank.map_or(format!("process {}", process.pid), |rank| format!("rank {rank}"))
}

fn of_chrome(sandbox: &Sandbox, lead: &ProcessSummary) -> Figures {
    let text = sandbox.run("dltop export --format chrome -o - t.dltrace").exits(0).out;
    // There is an event to a line, and most are arrows.
    let lines =
        text.lines().filter(|line| line.starts_with("{\"ph\"") && !line.contains("dataflow"));
    let events =
        lines.map(|line| serde_json::from_str::<Value>(line.trim_end_matches(',')).unwrap());
    let mut figures = Figures::default();
    let mut pid = Value::Null;
    for event in events {
        let arguments = &event["args"];
        if event["name"] == "process_name" && arguments["name"] == title(lead) {
            pid = event["pid"].clone();
        } else if event["pid"] != pid {
            continue;
        } else if event["cat"] == "step" {
            let name = event["name"].as_str().unwrap();
            figures.steps.push(name.trim_start_matches("step ").parse().unwrap());
        } else if event["ph"] == "C" {
            figures.peak_bytes = figures.peak_bytes.max(arguments["bytes"].as_u64().unwrap());
        } else if let Some(drawn) = event["dur"].as_f64() {
            let duration_ns =
                arguments["duration_ns"].as_u64().unwrap_or((drawn * 1e3).round() as u64);
            figures.count(arguments["scope"].as_str(), 1, duration_ns);
        }
    }
    figures
}

fn of_parquet(sandbox: &Sandbox, lead: &ProcessSummary) -> Figures {
    sandbox.run("dltop export --format parquet -o tables t.dltrace").exits(0);
    let mut reader = Command::new(&*READERS);
    reader.arg(in_repository("tests/programs/read_exports.py")).arg("process");
    let read =
        Ran::of(reader.arg(sandbox.path("tables")).arg(lead.pid.to_string())).exits(0).json();
    let (steps, peak_bytes, modules) = serde_json::from_value(read).unwrap();
    Figures { steps, peak_bytes, modules }
}

/// The self times of each module's ops and of the ops inside those, which folded stacks hold. With
/// the recorder's own time taken out, their sum can be a little more than the top-level ops' time.
fn self_times(sandbox: &Sandbox, lead: &ProcessSummary) -> BTreeMap<String, u64> {
    let (mut by_module, mut nested_ns) = (BTreeMap::new(), BTreeMap::<_, u64>::new());
    let mut count = |stream, event: &Event, context: &Context| match event {
        _ if stream != lead.stream => {}
        Event::NestedOp(op) => *nested_ns.entry(op.thread).or_default() += op.self_ns,
        Event::Op(op) => {
            let self_ns = op.self_ns + nested_ns.remove(&op.thread).unwrap_or(0);
            if let Some(scope) = op.scope {
                *by_module.entry(context.definitions.name(scope).to_string()).or_default() +=
                    self_ns;
            }
        }
        _ => {}
    };
    let (mut analysis, mut decoder) = (Analysis::default(), Decoder::default());
    for piece in pieces(sandbox) {
        decoder.decode(&piece, |item| analysis.feed_and_observe(item, &mut count));
    }
    by_module
}

fn folded_ns(folded: &str, lead: &ProcessSummary, module: &str) -> u64 {
    let root = format!("{};", title(lead));
    let is_of_several = folded.lines().any(|line| line.starts_with(&root));
    let lines = folded.lines().filter(|line| !is_of_several || line.starts_with(&root));
    let is_in_module = |frames: &str| {
        // After the phase and the lines comes the module, if there is one, and then the op.
        let frames = frames.trim_start_matches(&root).split(';').skip(1);
        let mut rest = frames.skip_while(|frame| frame.ends_with(')'));
        rest.next() == Some(module) && rest.next().is_some()
    };
    let weights = lines.filter_map(|line| line.rsplit_once(' ')).filter(|it| is_in_module(it.0));
    weights.map(|(_, weight)| weight.parse::<u64>().unwrap()).sum()
}

/// Beside a run with no ops, every module has changed.
fn of_diff(sandbox: &Sandbox, lead: &ProcessSummary) -> Figures {
    sandbox.write(
        "idle.json",
        r#"{"traceEvents": [{"ph": "X", "name": "idle", "pid": 1, "tid": 1, "ts": 0, "dur": 1}]}"#,
    );
    let diff = sandbox.run("dltop diff --format json idle.json t.dltrace").exits(0).json();
    let peak_bytes = diff["totals"]["new"]["peak_bytes"].as_f64().unwrap() as u64;
    let mut figures = Figures { peak_bytes, ..Figures::default() };
    let total = |mean: &Value| (mean.as_f64().unwrap() * lead.measured_steps as f64).round() as u64;
    for row in list(&diff["by_module"]).iter().filter(|row| row["new"]["calls"] != 0.0) {
        let new = &row["new"];
        figures.count(row["name"].as_str(), total(&new["calls"]), total(&new["duration_ns"]));
    }
    figures
}

#[test]
fn a_nan_in_a_set_up_loop_is_in_no_step_and_the_screens_open_it() {
    let (sandbox, source) = Sandbox::with_program("set_up_nan.py");
    sandbox.run("dltop record --watch nan -o t.dltrace -- python set_up_nan.py").exits(0);
    sandbox.run("dltop report t.dltrace").prints("`log` makes a NaN").omits("in step");

    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["4 steps"]);
    let line = format!("set_up_nan.py:{}", line_of(&source, ".log()"));
    terminal.after("2d", &["outside steps", "log", &line]);
    // The replay has come to the third pass, and the header must not count those as steps.
    terminal.wait(|screen| (!screen.lines().next()?.contains(" step")).then_some(()));
    terminal.after(":1\r", &["2 steps"]);
}
