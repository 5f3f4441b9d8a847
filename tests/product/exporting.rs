//! `dltop export`, read back by other people's code.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::importing::gpu_rank;
use crate::support::{DEMO, Ran, Sandbox, in_repository, list};

pub static READERS: LazyLock<String> = LazyLock::new(|| {
    let mut command = Command::new(in_repository("scripts/python-env"));
    Ran::of(command.arg(in_repository("tests/requirements-readers.txt")))
        .exits(0)
        .out
        .trim()
        .to_owned()
});

fn exported(sandbox: &Sandbox, format: &str, input: &str) -> Value {
    sandbox.run(&format!("dltop export --format {format} -o out.{format} {input}")).exits(0);
    let mut reader = Command::new(&*READERS);
    reader.arg(in_repository("tests/programs/read_exports.py")).arg(format);
    Ran::of(reader.arg(sandbox.path(&format!("out.{format}")))).exits(0).json()
}

#[test]
fn every_format_holds_what_the_report_counts() {
    let sandbox = Sandbox::new();
    fs::copy(in_repository("traces/decoder.dltrace"), sandbox.path("a.dltrace")).unwrap();
    let report = sandbox.report("a.dltrace");
    let (totals, [chrome, folded, parquet]) = (
        &report["totals"],
        ["chrome", "folded", "parquet"].map(|format| exported(&sandbox, format, "a.dltrace")),
    );
    assert_eq!([&chrome["ops"], &parquet["ops"]], [&totals["ops"]; 2]);
    assert_eq!((&chrome["steps"], &chrome["repeats"]), (&report["steps"], &parquet["repeats"]));
    assert!(
        chrome["repeats"].as_u64() >= totals["redundant_ops"].as_u64()
            && chrome["arrows"].as_u64() > Some(100)
    );
    assert_eq!(parquet["allocations"], totals["allocations"]);
    assert_eq!(list(&parquet["rules"]).len(), list(&report["findings"]).len());
    let self_ns: u64 = list(&report["ops"]).iter().map(|op| op["self_ns"].as_u64().unwrap()).sum();
    assert_eq!(folded["self_ns"], self_ns);
    assert!(exported(&sandbox, "chrome", &format!("-- {DEMO}"))["repeats"].as_u64() >= Some(110));
}

#[test]
fn ranks_are_partitions_and_names_stay_private_and_plain() {
    let sandbox = Sandbox::new();
    let name = "a \"b\"; c\n\\";
    for rank in [0, 5] {
        let trace = gpu_rank(rank, 400).replace("\"aten::mm\"", &json!(name).to_string());
        sandbox.write(&format!("job/{rank}.json"), trace.replace("alice/", "alice/node7/"));
    }
    let tables = exported(&sandbox, "parquet", "job");
    assert_eq!(
        json!([tables["ranks"], tables["kernel_ns"], tables["files"]]),
        json!([[0, 5], 6_240_000, ["/home/_/_/train.py"]])
    );
    assert_eq!(exported(&sandbox, "parquet", "job/5.json")["ranks"], json!([5]));
    assert!(list(&exported(&sandbox, "chrome", "job")["names"]).contains(&name.into()));
    assert_eq!(exported(&sandbox, "folded", "job")["self_ns"], 6_240_000);
    assert_eq!(exported(&sandbox, "folded-host", "job")["self_ns"], 400_000);
    for format in ["chrome", "folded"] {
        sandbox
            .run(&format!("dltop export --format {format} -o - job"))
            .exits(0)
            .omits("alice")
            .omits("node7");
        sandbox
            .run(&format!("dltop export --format {format} --keep-names -o - job"))
            .exits(0)
            .prints("/home/alice/node7/");
    }
    sandbox.run("dltop export --format chrome -o job/0.json job/0.json").refuses("is a trace");
    sandbox.run("dltop export --format chrome -o job/0.json job").refuses("is a trace");
    sandbox.run("dltop export --format parquet -o job job").refuses("left as it is");
    sandbox.run("dltop export --format chrome -o out.chrome gone.json").refuses("no such file");
    assert!(sandbox.read("out.chrome").ends_with("]}\n"));
}
