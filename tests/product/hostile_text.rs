//! A program's names, paths, source and output stay text on every screen and in every format.
//!
//! `formats.rs` has the markup of each format, and op names, which PyTorch keeps plain.

use crate::support::{Sandbox, in_repository};
use crate::terminal::Terminal;

const FILES: [&str; 2] = ["+!touch obeyed;$(touch obeyed).py", "-c`touch obeyed`.py"];

#[track_caller]
fn is_inert(text: &str, what: &str) {
    let obeyed = "\x1b]0; \x1b[6n \x1bP \x07 \x7f \u{9b} \u{9d} \u{202e} \u{2066} \u{200f}";
    for command in obeyed.split(' ') {
        assert!(!text.contains(command), "{what} has {command:?}");
    }
}

#[test]
fn nothing_that_a_program_says_is_obeyed() {
    let (sandbox, _) = Sandbox::with_program("hostile.py");
    sandbox.write("edit.sh", r#"printf '%s\n' "$@" >> edited; echo editing; read line"#);
    let line = "env EDITOR=sh\tedit.sh dltop run --capture all -o t.dltrace --break op:cumsum -- python hostile.py";
    let mut terminal = Terminal::of_size(&sandbox, line, 50, 200);
    terminal.shows(&["Paused after cumsum", "module]0;title"]);
    terminal.after("yc", &["ENDED"]);
    every_screen(&mut terminal);
    the_editor(&sandbox, &mut terminal);
    terminal.after("q", &["output", "repeated-op"]);
    terminal.exits(0);
    let written = terminal.written();
    is_inert(&written, "a screen, or the output after it");
    the_clipboard(&sandbox, &written);
    every_format(&sandbox);
}

fn every_screen(terminal: &mut Terminal) {
    let screens = [
        ("1", "Worth fixing"),
        ("2", "# source ]0;title"),
        ("3vv/title\r", "module]0;title"),
        ("3v/title\r", "file]0;title"),
        ("4", "leads to"),
        ("5", "Within step"),
        ("6/title\r", "range]0;title"),
        ("7/cumsum\r", "module]0;title"),
        ("8", "output"),
    ];
    for (keys, text) in screens {
        terminal.after(keys, &[text]);
        terminal.after("y", &["copied: "]);
    }
}

fn the_editor(sandbox: &Sandbox, terminal: &mut Terminal) {
    for keys in ["2g", "j"] {
        terminal.after(&format!("{keys}e"), &["editing"]);
        terminal.after("\r", &["╭ Findings"]);
    }
    let edited = sandbox.read("edited");
    let mut arguments: Vec<_> = edited.lines().collect();
    arguments.sort_unstable();
    let [first, second] = FILES.map(|name| sandbox.path(name).display().to_string());
    assert_eq!(arguments, ["+3", "+3", &first, &second]);
    assert!(!sandbox.path("obeyed").exists());
}

fn the_clipboard(sandbox: &Sandbox, written: &str) {
    let copies = written.split("\x1b]52;c;").skip(1);
    let copies: Vec<_> = copies.filter_map(|rest| rest.split(['\x1b', '\x07']).next()).collect();
    sandbox.write("copied", copies.join("\n"));
    let copied = sandbox.run("base64 --decode copied").exits(0).prints("]0;title").omits("\x1b");
    is_inert(&copied.out, "the clipboard");
}

fn every_format(sandbox: &Sandbox) {
    std::fs::copy(in_repository("traces/decoder.dltrace"), sandbox.path("other.dltrace")).unwrap();
    let reports = ["text", "json", "markdown", "html", "sarif", "junit", "github"]
        .map(|format| format!("report --all --format {format} t.dltrace"));
    let diffs = ["text", "json", "markdown"]
        .map(|format| format!("diff --all --format {format} other.dltrace t.dltrace"));
    let exports = ["chrome", "folded", "dot"]
        .map(|format| format!("export --format {format} -o - t.dltrace"));
    for command in reports.iter().chain(&diffs).chain(&exports) {
        let ran = sandbox.run(&format!("dltop {command}")).exits(0).prints("obeyed").omits("\x1b");
        is_inert(&(ran.out + &ran.err), command);
    }
    for format in ["text", "markdown", "html"] {
        let ran = sandbox.run(&format!("dltop report --format {format} t.dltrace"));
        ran.prints("[error]").omits("##[");
    }
    let chrome = sandbox.run("dltop export --format chrome -o - t.dltrace").json();
    assert!(chrome.to_string().contains("\u{9b}2J"), "an export keeps each name whole");
}

#[test]
fn an_escape_sequence_that_never_ends_hides_no_later_line() {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", r"printf 'a \033] open\nfirst\nb \033_ open\nsecond\n'");
    let mut terminal = Terminal::open(&sandbox, "dltop run -- sh job.sh");
    terminal.shows(&["ENDED", "first", "second"]);
    terminal.press("q");
    terminal.exits(0);
    terminal.shows(&["a \nfirst\nb \nsecond"]);
}
