//! What an output may take the place of, and who can read it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::Sandbox;

/// Each command that writes one file, which is to be named after it.
const WRITERS: [&str; 5] = [
    "record -o OUT -- dltop demo --train --steps 3",
    "export --format chrome -o OUT t.dltrace",
    "export --format folded -o OUT t.dltrace",
    "export --format dot -o OUT t.dltrace",
    "check --write-baseline OUT t.dltrace",
];

fn command(writer: &str, output: &str) -> String {
    format!("sh careless.sh dltop {}", writer.replace("OUT", output))
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_trace("decoder");
    sandbox.write("careless.sh", "umask 0; exec \"$@\"");
    sandbox
}

fn mode(sandbox: &Sandbox, name: &str) -> u32 {
    sandbox.path(name).metadata().unwrap().permissions().mode() & 0o777
}

fn set_mode(sandbox: &Sandbox, name: &str, mode: u32) {
    fs::set_permissions(sandbox.path(name), Permissions::from_mode(mode)).unwrap();
}

#[test]
fn an_output_replaces_only_a_writable_file_of_its_own_kind() {
    let sandbox = sandbox();
    let mut others = vec!["train.py".to_owned(), "notes.dltrace".to_owned()];
    others.iter().for_each(|name| sandbox.write(name, "print('my work; 1')\n"));
    for (writer, number) in WRITERS.iter().zip(0..) {
        others.push(number.to_string());
        sandbox.run(&command(writer, &number.to_string())).exits(0);
    }
    let contents =
        || others.iter().map(|it| fs::read(sandbox.path(it)).unwrap()).collect::<Vec<_>>();
    for (writer, number) in WRITERS.iter().zip(0..) {
        let (own, before) = (number.to_string(), contents());
        for other in others.iter().filter(|other| **other != own) {
            sandbox.run(&command(writer, other)).refuses("so it was left as it is");
        }
        set_mode(&sandbox, &own, 0o444);
        sandbox.run(&command(writer, &own)).refuses("is read-only");
        assert!(contents() == before, "{writer}");
        set_mode(&sandbox, &own, 0o644);
        sandbox.run(&command(writer, &own)).exits(0);
    }
}

#[test]
fn a_file_that_the_program_makes_meanwhile_is_kept() {
    let sandbox = sandbox();
    sandbox.write("job.sh", "\"$@\" && echo weights > model.pt");
    let ran = sandbox.run("dltop record -o model.pt -- sh job.sh dltop demo --train --steps 3");
    assert!(ran.exits(2).err.contains("this run is in model.pt.partial"));
    assert_eq!(sandbox.read("model.pt"), "weights\n");
    assert_eq!(sandbox.report("model.pt.partial")["complete"], true);
}

#[test]
fn traces_and_exports_are_their_owner_s_alone_unless_shared_on_purpose() {
    let sandbox = sandbox();
    for (writer, number) in WRITERS[..4].iter().zip(0..) {
        let name = number.to_string();
        for (earlier, expected) in [(None, 0o600), (Some(0o644), 0o600), (Some(0o640), 0o640)] {
            earlier.inspect(|&earlier| set_mode(&sandbox, &name, earlier));
            sandbox.run(&command(writer, &name)).exits(0);
            assert_eq!(mode(&sandbox, &name), expected, "{writer}");
        }
    }
    sandbox.run(&command(WRITERS[4], "baseline.toml")).exits(0);
    assert_eq!(mode(&sandbox, "baseline.toml"), 0o666);

    let tables = command("export --format parquet -o OUT t.dltrace", "tables/node7");
    sandbox.run(&tables).exits(0);
    sandbox.run(&tables.replace("tables/", "careless.sh/")).refuses("careless.sh is not a folder");
    assert_eq!(sandbox.run("find tables -perm /077").exits(0).out, "");
    sandbox.run("find tables/node7/ops -type f -exec chmod 400 {} +").exits(0);
    sandbox.run(&tables).refuses("read-only");
}
