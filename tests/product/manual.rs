//! The README, the tutorial, the manual page and the completions say what is so.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::{DLTOP, Ran, Running, Sandbox, eventually, in_repository};
use crate::terminal::Terminal;

const README: &str = include_str!("../../README.md");

/// The lines of a page's blocks in one language.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(language))
        .flat_map(|it| it.lines().skip(1))
        .collect()
}

#[test]
fn the_readme_s_commands_work() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", include_str!("../programs/decoder.py"));
    sandbox.write("run.pt.trace.json", crate::importing::gpu_rank(0, 300));
    sandbox.run("gzip run.pt.trace.json").exits(0);
    symlink(in_repository("traces"), sandbox.path("traces")).unwrap();
    let job = sandbox.start_training();

    let mut ran = 0;
    for line in blocks(README, "sh") {
        let command = line.split(" #").next().unwrap().trim();
        let command = command.replace("PID", &job.0.id().to_string());
        let command = command.replace("cargo run --release --", "dltop");
        let words: Vec<_> = command.split(' ').collect();
        let watch = |texts: &[&str]| {
            let mut terminal = Terminal::open(&sandbox, &command);
            terminal.shows(texts);
            terminal.press("q");
            terminal.exits(0);
        };
        match words[..] {
            // `scripts/try-install` runs these, as each is a release build. And this is that script.
            ["cargo" | "pip", "install", ..] | ["scripts/test"] => continue,
            ["dltop", "demo" | "attach", ..] => watch(&["LIVE", "repeated-op"]),
            ["dltop", "run", ..] => watch(&["ENDED", "repeated-op"]),
            ["dltop", "dump", _] => {
                sandbox
                    .write("stuck.py", "import time, torch\nopen('ready', 'w')\ntime.sleep(900)");
                let stuck = Running(sandbox.command("python stuck.py").spawn().unwrap());
                eventually(|| sandbox.path("ready").exists().then_some(()).ok_or(String::new()));
                sandbox.run(&format!("dltop dump {}", stuck.0.id())).exits(0).prints("stuck.py:3");
            }
            ["dltop", "record", ..] => _ = sandbox.run(&command).exits(0),
            ["dltop", "report", ..] => _ = sandbox.run(&command).exits(0).prints("repeated-op"),
            ["dltop", "check", ..] => _ = sandbox.run(&command).exits(1).prints("repeated-op"),
            ["dltop", _] => watch(&["REPLAY", "Costliest"]),
            _ => panic!("nothing runs the README's `{command}`"),
        }
        ran += 1;
    }
    assert!(ran >= 6);
}

#[test]
fn the_readme_s_finding_is_what_dltop_prints() {
    let mut report = Sandbox::new().command("dltop report traces/decoder.dltrace");
    let printed =
        Ran::of(report.current_dir(in_repository("")).env_remove("DLTOP_DIR")).exits(0).out;
    let shown = blocks(README, "text");
    assert!(shown.len() > 10);
    for line in shown {
        // The README leaves out the folder that the program was in.
        let end = line.trim_start().trim_start_matches("--> ");
        assert!(printed.lines().any(|it| it.contains(end)), "{line:?} is not in:\n{printed}");
    }
}

#[test]
fn the_tutorial_s_commands_print_what_it_shows() {
    let read = |name| fs::read_to_string(in_repository(name)).unwrap();
    let sandbox = Sandbox::new();
    sandbox.write("train.py", read("docs/tutorial/train.py"));
    let session = format!("\n{}", blocks(&read("docs/tutorial.md"), "console").join("\n"));

    for exchange in session.split("\n$ ").skip(1) {
        let (command, shown) = exchange.split_once('\n').unwrap_or((exchange, ""));
        if command == "dltop before.dltrace" {
            let mut terminal = Terminal::open(&sandbox, command);
            terminal.shows(&["REPLAY"]);
            for (key, text) in [("2", "is padding"), ("4", "train.py"), ("9", "gradient")] {
                terminal.after(key, &[text]);
            }
            terminal.press("q");
            terminal.exits(0);
            continue;
        }
        let status = i32::from(shown.contains("check failed"));
        let printed = Ran::of(&mut sandbox.shell(command)).exits(status).out;
        // The clock decides the words of these.
        let timed = ["verdict:", "evidence:", "try first:"];
        let is_timed = |line: &str| timed.iter().any(|label| line.starts_with(label));
        let mut openings = printed.lines().map(opening);
        for line in shown.lines().filter(|line| !is_timed(line) && !opening(line).is_empty()) {
            assert!(
                openings.any(|it| it.starts_with(&opening(line))),
                "{line:?} is not in:\n{printed}"
            );
        }
    }
    assert!(sandbox.read("before.html").contains("of each batch is padding"));
}

/// The first words of a line, without figures, their units, or the name of the costliest op.
fn opening(line: &str) -> Vec<&str> {
    let is_a_unit = |word: &str| ["µs", "ms", "s"].contains(&word.trim_end_matches(','));
    let is_a_word = |word: &&str| {
        word.contains(char::is_alphabetic)
            && !word.starts_with(|it: char| it.is_numeric() || it == '`')
            && !is_a_unit(word)
    };
    line.split(' ').filter(is_a_word).take(6).collect()
}

#[test]
fn every_link_between_pages_leads_to_a_page_and_a_heading() {
    let pages = fs::read_dir(in_repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|it| it == "md"));
    for page in pages.chain([in_repository("README.md")]) {
        let name = page.file_name().unwrap().to_str().unwrap();
        assert!(name == "README.md" || README.contains(&format!("(docs/{name}")), "{name}");
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{name}: {link}");
            assert!(anchor.is_empty() || has_heading(&target, anchor), "{name}: {link}");
        }
    }
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let slug = |heading: &str| {
        let kept = heading.trim().chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let text = fs::read_to_string(page).unwrap();
    let mut headings = text.lines().filter(|line| line.starts_with('#'));
    headings.any(|line| slug(line.trim_start_matches('#')) == anchor)
}

#[test]
fn the_manual_page_of_the_wheel_is_up_to_date() {
    let page = Sandbox::new().run("dltop man").exits(0).prints("\\-\\-max\\-redundant\\-ops").out;
    let packaged = in_repository("packaging/data/share/man/man1/dltop.1");
    if std::env::var_os("DLTOP_ACCEPT").is_some() {
        fs::write(&packaged, &page).unwrap();
    }
    assert!(fs::read_to_string(packaged).unwrap() == page, "write it anew with DLTOP_ACCEPT=1");
}

#[test]
fn bash_completes_commands_flags_and_their_values() {
    let sandbox = Sandbox::new();
    let loader = in_repository("packaging/data/share/bash-completion/completions/dltop");
    let script = format!(
        "PATH='{}':$PATH; . '{}'
         COMP_WORDS=(dltop \"$@\") COMP_CWORD=$#
         _dltop dltop \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[*]}}\"",
        Path::new(DLTOP).parent().unwrap().display(),
        loader.display(),
    );
    sandbox.write("complete.sh", script);
    for (typed, offered) in [
        ("rec", "record"),
        ("record --no", "--no-source"),
        ("demo beam", "beam-search"),
        ("report --format sa", "sarif"),
    ] {
        let ran = sandbox.run(&format!("bash complete.sh {typed}")).exits(0);
        assert_eq!(ran.out.trim(), offered);
    }
}
