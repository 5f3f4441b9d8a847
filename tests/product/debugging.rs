//! Pausing, stepping and inspecting programs of both kinds, through the screens' own client.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use dltop_trace::debug::{Breakpoint, Number, Paused, Reason, Until, Window};
use dltop_trace::format::{self, Decoder, Item};
use dltop_trace::{Cause, Home, Op, OpId, Phase, Record, Slot};

use crate::debugger::{Debugger, debuggable};
use crate::runtime;
use crate::support::{Running, Sandbox, eventually, line_of};

/// A program that was started with a breakpoint on its first step, under a sampling dltop.
struct Job {
    sandbox: Sandbox,
    dltop: Running,
    home: Home,
    file: &'static str,
    source: String,
}

impl Job {
    fn start(sandbox: Sandbox, file: &'static str, source: String, command: &str) -> Self {
        let log = File::create(sandbox.path("training.log")).unwrap();
        let line = format!(
            "dltop record --capture sampled -o t.dltrace -- env DLTOP_BREAK=step:0 {command}"
        );
        let dltop = Running(sandbox.command(&line).stdout(log).spawn().unwrap());
        Self { home: Home::at(&sandbox.home()).unwrap(), sandbox, dltop, file, source }
    }

    fn connect(&self) -> Debugger {
        eventually(|| {
            let pid = debuggable(&self.home, self.dltop.0.id()).pop().ok_or("it has no socket")?;
            Debugger::connect_in(&self.home, pid).map_err(|error| error.to_string())
        })
    }

    fn line(&self, mark: &str) -> u32 {
        let comment = if self.file.ends_with(".py") { "#" } else { "//" };
        line_of(&self.source, &format!("{comment} {mark}")) as u32
    }

    fn at(&self, mark: &str) -> String {
        format!("{}:{}", self.file, self.line(mark))
    }

    #[track_caller]
    fn is_at(&self, paused: &Paused, mark: &str) {
        let mut frames = paused.stack.iter().filter(|frame| frame.file.ends_with(self.file));
        assert!(frames.any(|frame| frame.line == self.line(mark)), "not at {mark}: {paused:#?}");
    }

    /// Waits for dltop to have saved an op. Gives it, and whether any steps were not captured.
    fn recorded(&self, id: OpId) -> (Op, bool) {
        eventually(|| {
            let mut scanner = format::open(&self.sandbox.path("t.dltrace.partial"))
                .map_err(|it| it.to_string())?;
            let (mut decoder, mut found, mut was_sampled) = (Decoder::default(), None, false);
            while let Ok(Some(piece)) = scanner.next_piece() {
                decoder.decode(&piece, |item| match item {
                    Item::Record(_, Record::Op(op)) if op.id == id => found = Some(op.clone()),
                    Item::Record(_, Record::Skipped(_)) => was_sampled = true,
                    _ => {}
                });
            }
            Ok((found.ok_or("the op is not in the trace")?, was_sampled))
        })
    }

    /// Reaches each kind of breakpoint in turn.
    fn steps_through_training(&self, debugger: &mut Debugger, module: &str, inner_op: &str) {
        let first = stopped(debugger);
        assert_eq!(
            (first.step, &first.reason),
            (Some(0), &Reason::Breakpoint(Breakpoint::Step(0)))
        );
        assert_eq!(first.warning, None);
        let second = Debugger::connect_in(&self.home, debugger.pid()).err().unwrap();
        assert!(second.to_string().contains("another dltop is debugging it"), "{second}");

        let began = Instant::now();
        debugger.run(Until::NextOp).unwrap();
        let before = stopped(debugger);
        let pause = Duration::from_millis(400);
        std::thread::sleep(pause);
        assert_eq!(debugger.pause().unwrap().paused.unwrap().number, before.number);
        debugger.run(Until::NextOp).unwrap();
        let after = stopped(debugger);
        let unpaused = began.elapsed() - pause;
        assert!(first.op < before.op && before.op < after.op && after.reason == Reason::NextOp);
        let [from, to] = [before.op, after.op].map(|id| self.recorded(id).0.start);
        assert!(u128::from(to.ns_since(from)) <= unpaused.as_nanos(), "the pause was counted");

        debugger.run(Until::NextStep).unwrap();
        assert_eq!(stopped(debugger).step, Some(1));
        let in_module = run_to(debugger, &format!("module:{module}"));
        assert!(in_module.module.unwrap().ends_with(module) && in_module.step == Some(1));
        assert_eq!(run_to(debugger, "step:3").step, Some(3));
        assert_eq!(run_to(debugger, &format!("op:{inner_op}")).phase, Phase::Forward);
        // Every kind of op must bear being stopped at and read.
        let mut phases = Vec::new();
        while let Paused { step: Some(3), phase, .. } = *stopped(debugger) {
            phases.push(phase);
            debugger.run(Until::NextOp).unwrap();
        }
        assert!(phases.contains(&Phase::Backward) && phases.contains(&Phase::Optimizer));
        let call = run_to(debugger, &self.at("calls the model"));
        self.is_at(&call, "calls the model");
        assert_eq!(call.step, Some(4));

        let rest = [("alloc>1MiB", "large"), ("inf", "overflows"), ("nan", "undefined")];
        for (breakpoint, mark) in rest {
            let paused = run_to(debugger, breakpoint);
            self.is_at(&paused, mark);
            if mark == "large" {
                self.is_at(&run_to(debugger, "redundant"), "twice");
            } else if mark == "undefined" {
                let nans =
                    [&paused.inputs, &paused.outputs].map(|it| it[0].statistics.unwrap().nans);
                assert!(paused.nan == Some(Cause::Computed) && nans[0] == 0 && nans[1] > 0);
            }
        }
    }

    /// Leaves it paused, comes back, and kills dltop at another pause.
    fn outlives_its_debuggers(mut self, mut debugger: Debugger, rare_op: &str, samples: bool) {
        self.is_at(&run_to(&mut debugger, &self.at("last stop")), "last stop");
        let ticks = self.sandbox.read("ticks").len();
        std::thread::sleep(Duration::from_millis(200));
        assert!(self.sandbox.read("ticks").len() <= ticks + 1, "another thread runs on");
        drop(debugger);
        self.sandbox.logs("under way");
        assert!(self.sandbox.read("training.log").contains("same bits: True"));

        let mut debugger = self.connect();
        let refusal = debugger.window(Slot::Output(0), Window::default()).unwrap_err();
        assert!(refusal.to_string().contains("not paused") && debugger.is_connected());
        debugger.set_breakpoints(&[rare_op.parse().unwrap()]).unwrap();
        self.sandbox.write("now", "");
        let once = stopped(&mut debugger);
        self.is_at(&once, "once");
        assert_eq!(self.recorded(once.op).1, samples);
        assert!(!self.sandbox.read("training.log").contains("the end"));
        self.dltop.0.kill().unwrap();
        self.sandbox.logs("the end");
    }
}

#[track_caller]
fn stopped(debugger: &mut Debugger) -> Box<Paused> {
    eventually(|| debugger.status().unwrap().paused.ok_or_else(|| "it runs on".to_owned()))
}

#[track_caller]
fn run_to(debugger: &mut Debugger, breakpoint: &str) -> Box<Paused> {
    let breakpoint: Breakpoint = breakpoint.parse().unwrap();
    debugger.set_breakpoints(std::slice::from_ref(&breakpoint)).unwrap();
    debugger.run(Until::Breakpoint).unwrap();
    let paused = stopped(debugger);
    assert_eq!(paused.reason, Reason::Breakpoint(breakpoint));
    paused
}

/// Part of the second matrix of the op's first input.
fn corner(
    debugger: &mut Debugger,
    paused: &Paused,
    columns: std::ops::Range<u64>,
) -> Vec<Vec<f64>> {
    let leading = vec![1; paused.inputs[0].shape.len().saturating_sub(2)];
    let rows = debugger.window(Slot::Input(0), Window { leading, rows: 0..3, columns }).unwrap();
    let real = |number| match number {
        Number::Float(number) => number,
        Number::Int(number) => number as f64,
        Number::Bool(flag) => flag.into(),
    };
    rows.into_iter().map(|row| row.into_iter().map(real).collect()).collect()
}

#[test]
fn a_pytorch_program() {
    let (sandbox, source) = Sandbox::with_program("debuggee.py");
    let job = Job::start(sandbox, "debuggee.py", source, "python debuggee.py");
    let mut debugger = job.connect();
    job.steps_through_training(&mut debugger, "Sequential.0", "addmm");
    for number in 0..15 {
        let paused = run_to(&mut debugger, &job.at("specimen"));
        let tensor = &paused.inputs[0];
        debugger.save(tensor, &job.sandbox.path(&format!("{number}.npy"))).unwrap();
        let rows = corner(&mut debugger, &paused, 2..9);
        let words: Vec<_> = rows.concat().iter().map(f64::to_string).collect();
        job.sandbox.write(&format!("{number}.json"), serde_json::to_vec(&(tensor, words)).unwrap());
    }
    job.outlives_its_debuggers(debugger, "op:erfinv", true);
}

#[test]
fn a_program_on_the_runtime() {
    let command = runtime::command("debuggee");
    let job = Job::start(Sandbox::new(), "runtime.rs", runtime::SOURCE.to_owned(), &command);
    let mut debugger = job.connect();
    job.steps_through_training(&mut debugger, "model", "gelu");
    let expected: [(&str, &[f64], f64); 4] = [
        ("f32", &[17.0, 21.0, 18.0, 22.0], 11.5),
        ("f32", &[], 0.0),
        ("bool", &[0.0, 0.0, 0.0, 0.0, 1.0, 1.0], 0.125),
        ("i64", &[13.0, 14.0, 17.0, 18.0, 21.0, 22.0], 11.5),
    ];
    for (dtype, values, mean) in expected {
        let paused = run_to(&mut debugger, &job.at("specimen"));
        let tensor = &paused.inputs[0];
        assert_eq!((&*tensor.dtype, tensor.statistics.unwrap().mean), (dtype, mean));
        assert_eq!(corner(&mut debugger, &paused, 1..3).concat(), values);
    }
    let tensor = &stopped(&mut debugger).inputs[0];
    debugger.save(tensor, &job.sandbox.path("t.npy")).unwrap();
    let numbers: Vec<u8> = (0..24_i64).flat_map(i64::to_le_bytes).collect();
    assert!(fs::read(job.sandbox.path("t.npy")).unwrap().ends_with(&numbers));
    assert!(debugger.save(tensor, &job.sandbox.path("missing/t.npy")).is_err());
    let outside = Window { leading: vec![2], rows: 0..1, columns: 0..1 };
    assert!(debugger.window(tensor.slot, outside).is_err());
    assert!(debugger.window(Slot::Output(9), Window::default()).is_err());
    job.outlives_its_debuggers(debugger, "op:sign", false);
}

#[test]
fn a_paused_rank_warns_and_a_pause_that_nobody_took_over_ends_with_dltop() {
    let command = "RANK=1 WORLD_SIZE=2 dltop demo softmax --train --steps 2";
    let mut job = Job::start(Sandbox::new(), "", String::new(), command);
    assert!(stopped(&mut job.connect()).warning.unwrap().contains("collective"));
    assert!(job.dltop.0.wait().unwrap().success());

    let mut job = Job::start(Sandbox::new(), "", String::new(), command);
    job.recorded(OpId(1));
    assert_eq!(job.sandbox.read("training.log"), "");
    job.dltop.0.kill().unwrap();
    job.sandbox.logs("final checksum");
}

#[test]
fn a_breakpoint_that_is_mistyped_or_has_no_screen_is_refused() {
    let sandbox = Sandbox::new();
    for command in ["run --break setp:5 -- true", "demo --break op:", "replay --break x t.dltrace"]
    {
        let error = sandbox.run(&format!("dltop {command}")).exits(2).err;
        assert!(error.contains("op:NAME, FILE:LINE, module:PATH"), "{error}");
    }
    let headless =
        ["record -o t.dltrace", "report", "check"].map(|it| format!("{it} --break nan -- true"));
    for command in headless.iter().map(String::as_str).chain(["demo --train --break nan"]) {
        sandbox.run(&format!("dltop {command}")).refuses("--break needs a screen");
    }
}
