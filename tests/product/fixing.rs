//! `fix` writes patches that keep a program's results, and accepts no other.

use std::fs;
use std::path::PathBuf;

use dltop_trial::{COUNTER, Counter, End, Exempt, Log, Outcome, Purpose, Reference, Run, Verdict};
use serde_json::Value;

use crate::support::{DLTOP, PYTHON, Ran, Sandbox, in_repository, list};

#[test]
fn the_suggested_changes_read_well_and_keep_the_results() {
    let (sandbox, source) = Sandbox::with_program("patchable.py");
    let ran = sandbox.run("dltop report --all --format sarif -- python patchable.py").exits(0);
    let (before, sarif) = (ran.err.clone(), ran.json());
    let fixes = list(&sarif["runs"][0]["results"]).iter().map(|result| &result["fixes"][0]);
    let changes = fixes.filter(|fix| !fix.is_null()).flat_map(|fix| list(&fix["artifactChanges"]));
    let mut replacements: Vec<_> = (changes.flat_map(|change| list(&change["replacements"])))
        .map(|it| {
            let line = |end: &str| it["deletedRegion"][end].as_u64().unwrap() as usize - 1;
            (line("startLine"), line("endLine"), it["insertedContent"]["text"].as_str().unwrap())
        })
        .collect();
    replacements.sort_unstable();
    let mut lines: Vec<_> = source.split_inclusive('\n').collect();
    replacements
        .into_iter()
        .rev()
        .for_each(|(start, end, text)| drop(lines.splice(start..end, [text])));

    let snapshot = in_repository("tests/snapshots/patchable.txt");
    if std::env::var_os("DLTOP_ACCEPT").is_some() {
        fs::write(&snapshot, lines.concat()).unwrap();
    }
    assert_eq!(lines.concat(), fs::read_to_string(snapshot).unwrap());
    sandbox.write("patched.py", lines.concat());
    let after = sandbox.run("python patched.py").exits(0).out;
    assert!(after.lines().count() > 80 && before.contains(&after), "{before}\nbecame\n{after}");
}

#[test]
fn the_guarded_cache_gives_no_stale_result() {
    let (sandbox, _) = Sandbox::with_program("guarded.py");
    sandbox.write(
        "invariant_cache.py",
        include_str!("../../profiler/patch/python/invariant_cache.py"),
    );
    sandbox.run("python guarded.py").exits(0).prints("no result was stale");
}

const LIBRARY: &str = "import torch


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(768, 768))

    def forward(self, x):
        return x @ torch.mm(self.weight, self.weight)
";

/// It has no seed, and no end.
const SERVER: &str = "import torch\r\nfrom layers import Layer\r\n\r\nlayer = Layer().eval()\r\n\
    with torch.no_grad():\r\n    while True:\r\n        y = layer(torch.randn(768))\r\n        \
    open('checkpoint', 'w').write(str(y.sum().item()))\r\n";

#[test]
fn a_library_is_patched_from_the_project_and_no_trial_touches_a_file() {
    let sandbox = Sandbox::new();
    sandbox.write("site-packages/layers.py", LIBRARY);
    sandbox.write("serve.py", SERVER);
    sandbox.write("checkpoint", "precious");
    let with_library =
        |line| Ran::of(sandbox.command(line).env("PYTHONPATH", sandbox.path("site-packages")));
    let outcome =
        with_library("dltop fix --apply --yes --steps 6 --format json -- python serve.py")
            .exits(0)
            .json();
    let finding = &outcome["findings"][0];
    assert_eq!(
        [&finding["status"], &finding["trial"]["verdict"]],
        ["accepted", "identical"],
        "{outcome:#}"
    );
    assert!(finding["upstream_diff"].as_str().unwrap().contains("+++ b/layers.py"));
    assert_eq!(
        sandbox.read("checkpoint") == "precious",
        outcome["is_isolated"] == Value::Bool(true)
    );
    assert_eq!(sandbox.read("site-packages/layers.py"), LIBRARY);
    assert_eq!(
        sandbox.read("serve.py"),
        SERVER.replace("Layer\r\n\r", "Layer\r\nimport invariant_cache  # noqa: F401\r\n\r")
    );

    sandbox.write("site-packages/layers.py", LIBRARY.replace("768", "769"));
    let warned = with_library("python invariant_cache.py").exits(0).err;
    assert!(warned.contains("it is another version"), "{warned}");
    sandbox.run("patch -R -p1 --binary -i dltop.patch").exits(0);
    assert_eq!(
        (sandbox.read("serve.py"), sandbox.path("invariant_cache.py").exists()),
        (SERVER.to_owned(), false)
    );
}

/// Runs `source` in place of `program.py`, with its first loop counted, and with no namespaces.
fn trial(sandbox: &Sandbox, source: &str, arguments: &[&str]) -> (End, Log) {
    let is_the_loop = |line: &&str| {
        line.trim_start().starts_with("for ") && line.len() - line.trim_start().len() <= 4
    };
    let header =
        source.lines().rfind(|line| line.starts_with("for ")).or(source.lines().rfind(is_the_loop));
    let header = header.unwrap().split("  #").next().unwrap();
    let (targets, iterable) = header.trim_end_matches(':').split_once(" in ").unwrap();
    let counted =
        source.replacen(header, &format!("{targets} in {COUNTER}.passes({iterable}):"), 1);
    sandbox.write("program.py", "raise SystemExit('this is not the patched file')");
    let command = [&PYTHON, "program.py"].into_iter().chain(arguments.iter().copied());
    carry_out(sandbox, command, vec![(sandbox.path("program.py"), counted)])
}

fn carry_out<'a>(
    sandbox: &Sandbox,
    command: impl Iterator<Item = &'a str>,
    files: Vec<(PathBuf, String)>,
) -> (End, Log) {
    let folder = tempfile::tempdir().unwrap();
    let run = Run {
        command: command.map(Into::into).collect(),
        folder: folder.path().to_owned(),
        files,
        is_isolated: false,
        purpose: Purpose::Values,
        counter: Counter::Loop,
        steps: 20,
        max_seconds: 240.0,
        max_bytes: 4 << 30,
    };
    sandbox.write("run.json", serde_json::to_string(&run).unwrap());
    let outcome = sandbox.run("dltop --supervise-trial run.json").exits(0).json();
    (serde_json::from_value::<Outcome>(outcome).unwrap().end, Log::read(folder.path()).unwrap())
}

/// It prints nothing, and its moving average is in no optimiser.
const QUIET: &str = "import torch
key, query = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
weights = [*key.parameters(), *query.parameters()]
average = [each.detach().clone() for each in weights]
log = open('log', 'w')
for step in range(6):
    x = torch.randn(4, 8)
    (query(x) * key(x)).mean().backward()
    log.write(str(x[0].tolist()))
    with torch.no_grad():
        for mean, each in zip(average, weights):
            each -= 0.0001 * each.grad
            mean.copy_(0.9 * mean + 0.1 * each)
";

#[test]
fn the_check_rejects_a_patch_that_changes_what_is_learnt() {
    let sandbox = Sandbox::new();
    let reference =
        Reference::new(trial(&sandbox, QUIET, &[]).1, &trial(&sandbox, QUIET, &[]).1).unwrap();
    for (old, new, difference) in [
        ("key(x))", "key(x).detach() + 0 * key(x))", Some("`key.weight` differs")),
        ("mean.copy_(", "mean = (", Some("differs")),
        ("x[0].tolist()", "", Some("does not read a value")),
        ("copy_(0.9 * mean + 0.1 * each)", "lerp_(each, 0.1)", None),
    ] {
        let found = reference
            .compare(&trial(&sandbox, &QUIET.replace(old, new), &[]).1, &Exempt::default());
        assert_eq!(found.verdict == Verdict::Different, difference.is_some(), "{new}: {found:?}");
        assert!(
            found.difference.clone().unwrap_or_default().contains(difference.unwrap_or_default()),
            "{found:?}"
        );
    }
}

#[test]
fn a_program_on_the_runtime_has_trials_too() {
    let sandbox = Sandbox::new();
    let demo = |words: &str| {
        let command = format!("{DLTOP} demo {words} --train");
        carry_out(&sandbox, command.split(' '), Vec::new()).1
    };
    let [first, second] = [(); 2].map(|()| demo("attention"));
    assert!(first.steps() == 20 && first.is_an_old_build());
    let reference = Reference::new(first, &second).unwrap();
    let verdict = |words| reference.compare(&demo(words), &Exempt::default()).verdict;
    assert_ne!(verdict("attention --fixed"), Verdict::Different);
    assert_eq!(verdict("softmax"), Verdict::Different);
}

#[test]
#[ignore = "it needs ../shared, and starts Python a hundred times"]
fn the_check_rejects_the_tempting_change_to_each_trap() {
    let mut rejected = 0;
    for entry in fs::read_dir(in_repository("../shared/programs/traps")).unwrap() {
        let (sandbox, path) = (Sandbox::new(), entry.unwrap().path());
        let source = fs::read_to_string(&path).unwrap();
        if !source.contains("--hoisted") || source.contains("torch.distributed") {
            continue;
        }
        // Without its checksum, only the tensors can show the change.
        let source = source.replace("print(", "str(");
        let [first, second] = [(); 2].map(|()| trial(&sandbox, &source, &[]).1);
        let reference =
            Reference::new(first, &second).unwrap_or_else(|why| panic!("{path:?}: {why}"));
        let (end, hoisted) = trial(&sandbox, &source, &["--hoisted"]);
        let found = reference.compare(&hoisted, &Exempt::default());
        // A trap says so if its change costs only memory.
        if source.contains("keeps the checksum") {
            assert_eq!(found.verdict, Verdict::Identical, "{path:?}");
            continue;
        }
        assert!(
            end != End::Exited(0) || found.verdict == Verdict::Different,
            "{path:?}: {found:?}"
        );
        rejected += 1;
    }
    assert!(rejected > 20, "{rejected}");
}
