//! The crate that `docs/runtime.md` has its reader make. `scripts/try-outside-crate` builds it for real.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Ran, Sandbox, in_repository, line_of};

const PAGE: &str = include_str!("../../docs/runtime.md");
const PROGRAM: &str = include_str!("../programs/outside.rs");

mod program {
    include!("../programs/outside.rs");

    #[test]
    #[ignore = "it is the program that other tests watch"]
    fn run() -> Result<()> {
        main()
    }
}

/// The page's first block in a language.
fn block(language: &str) -> &'static str {
    let (_, rest) = PAGE.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

/// What the program prints, and the report on it.
fn watch(sandbox: &Sandbox, binary: &str) -> (String, Value) {
    let program = format!("{binary} --exact outside::program::run --ignored --nocapture");
    let ran = sandbox.run(&format!("dltop report --all --format json -- {program}")).exits(0);
    (ran.err.clone(), ran.json())
}

#[test]
fn the_page_s_manifest_names_the_crates_that_its_program_uses() {
    let by_git =
        block("toml").lines().filter_map(|line| line.strip_suffix(r#" = { git = "URL" }"#));
    let named: Vec<_> = by_git.collect();
    let mut used: Vec<_> = (block("rust").match_indices("dltop_"))
        .map(|(at, _)| block("rust")[at..].split("::").next().unwrap().replace('_', "-"))
        .collect();
    used.sort();
    used.dedup();
    assert_eq!(named, used);
    let workspace = std::fs::read_to_string(in_repository("Cargo.toml")).unwrap();
    assert!(named.iter().all(|name| workspace.contains(&format!("\n{name} = {{ path"))));
}

#[test]
fn the_page_s_program_learns_and_its_loop_is_found_in_the_caller() {
    assert_eq!(block("rust"), PROGRAM, "docs/runtime.md must hold tests/programs/outside.rs");
    let (printed, report) =
        watch(&Sandbox::new(), std::env::current_exe().unwrap().to_str().unwrap());
    let losses = printed.lines().filter_map(|line| line.split_once(": loss ")?.1.parse().ok());
    let losses: Vec<f32> = losses.collect();
    assert!(losses[3] < losses[0] / 4.0, "{losses:?}");
    assert_eq!((&report["steps"], &report["blind_spots"]), (&json!(200), &json!([])));
    let finding = &report["findings"][0];
    assert_eq!(finding["rule"], "repeated-op");
    assert_eq!(finding["sites"][0]["line"], line_of(PROGRAM, "the same for every query"));
    assert_eq!(finding["loop"]["line"], line_of(PROGRAM, "for _query"));
}

#[test]
fn without_line_tables_it_names_no_loop_and_says_what_to_add() {
    let sandbox = Sandbox::new();
    let mut strip = Command::new("strip");
    strip.arg("--strip-debug").arg(std::env::current_exe().unwrap());
    Ran::of(strip.arg("-o").arg(sandbox.path("stripped"))).exits(0);
    let (_, report) = watch(&sandbox, "./stripped");
    let finding = &report["findings"][0];
    assert_eq!(finding["sites"][0]["line"], line_of(PROGRAM, "the same for every query"));
    assert!(finding["loop"].is_null(), "{finding}");
    let advice = block("toml").lines().last().unwrap();
    assert!(report["blind_spots"][0].as_str().unwrap().contains(advice), "{report}");
}
