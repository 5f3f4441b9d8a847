//! The report as a page. `formats.rs` has a parser read one that is full of markup.

use dltop_trace::Record;

use crate::support::Sandbox;
use crate::traces::rewrite;

fn page(sandbox: &Sandbox, input: &str) -> String {
    sandbox.run(&format!("dltop report --format html {input}")).exits(0).out
}

#[track_caller]
fn holds(page: &str, texts: &[&str]) {
    let (_, body) = page.split_once("<body>").unwrap();
    texts.iter().for_each(|text| assert!(body.contains(text), "{text:?} is not in:\n{body}"));
}

#[test]
fn it_has_the_verdict_the_findings_over_their_source_and_the_pictures() {
    let sandbox = Sandbox::with_trace("decoder");
    let (page, text) = (page(&sandbox, "t.dltrace"), sandbox.run("dltop report t.dltrace").out);
    let verdict = text.lines().next().unwrap().strip_prefix("verdict: ").unwrap();
    let pictures = ["Where a step goes", "Step time", "Memory in tensors", "Ops by call stack"];
    holds(&page, &[verdict, "repeated-op", "keys = <mark>self.key(memory)</mark>"]);
    holds(&page, &pictures);
    let mean = text.split_once(" each after").unwrap().0.rsplit_once(", ").unwrap().1;
    holds(&page, &[&format!("mean {mean}"), "1 step of warm-up", "has longer tables"]);
    assert!(!page.contains("Loss") && !page.contains("/opt/example/decoder.py"));

    let check = sandbox.run("dltop check --deny repeated-op --format html t.dltrace").exits(1);
    holds(&check.out, &["check failed", "FAIL", "<mark>", "Ops by call stack"]);
    let diff = sandbox.run("dltop diff --format html t.dltrace t.dltrace").exits(2);
    assert!(diff.err.contains("text, json, markdown"), "{}", diff.err);
}

#[test]
fn an_allocation_that_fails_on_purpose_is_not_what_to_try_first() {
    holds(&page(&Sandbox::with_trace("training"), "t.dltrace"), &["4096 TiB", "(gc-pause)"]);
}

#[test]
fn a_leak_is_headed_by_its_share_of_the_memory() {
    holds(&page(&Sandbox::with_trace("gpu"), "t.dltrace"), &["<span>8.3% of the memory</span>"]);
}

#[test]
fn it_draws_nothing_that_the_trace_lacks() {
    let without_source = page(&Sandbox::with_trace("decoder-no-source"), "t.dltrace");
    holds(&without_source, &["decoder.py:29"]);
    assert!(!without_source.contains("<mark>"));

    let sampled = page(&Sandbox::with_trace("sampled"), "t.dltrace");
    holds(&sampled, &["only timed", "are shortened", "The gaps are steps that were not captured"]);

    let empty = page(&Sandbox::new(), "-- true");
    holds(&empty, &["No ops were seen"]);
    assert!(!empty.contains("<svg") && !empty.contains("<figure") && !empty.contains("<label"));
}

#[test]
fn its_size_is_bounded_whatever_the_run() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.py", include_str!("../programs/wide.py"));
    let wide = page(&sandbox, "--all -- python wide.py");
    let cuts = ["It shows 1024 of 1100 steps", "short or deep bars", " more, which the text"];
    holds(&wide, &cuts);
    holds(&wide, &["Loss at wide.py:", "not finite"]);
    assert!(wide.len() < 1 << 20, "{}", wide.len());

    let long = "x".repeat(50_000);
    rewrite(&sandbox, "decoder.dltrace", |record| match record {
        Record::Name(name) if name.text.starts_with("aten::") => {
            name.text = format!("{}{long}", name.text).into();
        }
        Record::Source(source) => {
            source.text = source.text.replace("# the keys", &format!("# {long}")).into();
        }
        _ => {}
    });
    let long_names = page(&sandbox, "--all decoder.dltrace");
    assert!(long_names.contains("xxx…") && !long_names.contains(&long[..3000]));
}
