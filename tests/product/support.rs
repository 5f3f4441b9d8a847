//! A folder to run dltop in, apart from every other test.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use dltop_trace::StreamId;
use dltop_trace::format::Piece;
use serde_json::Value;
use tempfile::TempDir;

pub const DLTOP: &str = env!("CARGO_BIN_EXE_dltop");

/// The command that trains the demo for ten steps.
pub const DEMO: &str = "dltop demo attention --train --steps 10";

/// Only a test that has hung waits this long. `DLTOP_TEST_PATIENCE` gives other seconds.
static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(std::env::var("DLTOP_TEST_PATIENCE").map_or(240, |it| it.parse().unwrap()))
});

pub static PYTHON: LazyLock<String> = LazyLock::new(|| {
    let found = Command::new(in_repository("scripts/python-env")).output().unwrap();
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    String::from_utf8(found.stdout).unwrap().trim().to_owned()
});

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// The number of the first line of `source` that holds `mark`.
pub fn line_of(source: &str, mark: &str) -> usize {
    source.lines().position(|line| line.contains(mark)).unwrap_or_else(|| panic!("no {mark}")) + 1
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(found) => return found,
            Err(state) => assert!(started.elapsed() < *PATIENCE, "gave up waiting:\n{state}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct Sandbox(TempDir);

impl Sandbox {
    /// An empty checkout.
    pub fn new() -> Self {
        let folder = TempDir::with_prefix_in("dltop-", "/tmp").unwrap();
        fs::create_dir_all(folder.path().join("checkout/.git")).unwrap();
        fs::DirBuilder::new().mode(0o700).create(folder.path().join("home")).unwrap();
        Self(folder)
    }

    /// A checkout that holds one of `tests/programs`, and that program's text.
    pub fn with_program(name: &str) -> (Self, String) {
        let source = fs::read_to_string(in_repository("tests/programs").join(name)).unwrap();
        let sandbox = Self::new();
        sandbox.write(name, &source);
        (sandbox, source)
    }

    /// A checkout that holds one of `traces/`, as `t.dltrace`.
    pub fn with_trace(name: &str) -> Self {
        let sandbox = Self::new();
        fs::copy(in_repository(&format!("traces/{name}.dltrace")), sandbox.path("t.dltrace"))
            .unwrap();
        sandbox
    }

    pub fn home(&self) -> PathBuf {
        self.0.path().join("home")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("checkout").join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// A command line whose words are parted by spaces. `dltop` and `python` are the ones under test.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ').map(|word| match word {
            "dltop" => OsStr::new(DLTOP),
            "python" => OsStr::new(&*PYTHON),
            _ => OsStr::new(word),
        });
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(self.path("")).env("DLTOP_DIR", self.home());
        command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        // Threads that spin make torch crawl beside other tests.
        command.env("OMP_NUM_THREADS", "2").env("OMP_WAIT_POLICY", "passive");
        // Without its compiled files, torch takes several times as long to import.
        for name in ["PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "DLTOP_OPTIMIZE", "RANK"] {
            command.env_remove(name);
        }
        command
    }

    /// A command line as a page of the docs prints it, for a shell to read.
    pub fn shell(&self, line: &str) -> Command {
        let functions = r#"dltop() { "$DLTOP" "$@"; }"#;
        let mut shell = self.command("sh -c");
        shell.arg(format!("{functions}\n{}", line.replace("-- python ", "-- \"$PYTHON\" ")));
        shell.env("DLTOP", DLTOP).env("PYTHON", &*PYTHON);
        shell
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line))
    }

    /// The JSON report, with every finding, on a trace or on `-- COMMAND`.
    #[track_caller]
    pub fn report(&self, input: &str) -> Value {
        self.run(&format!("dltop report --all --format json {input}")).exits(0).json()
    }

    /// Starts the demo's endless training, and waits until it is under way.
    pub fn start_training(&self) -> Running {
        let log = fs::File::create(self.path("training.log")).unwrap();
        let child = self.command("dltop demo attention --train").stdout(log).spawn().unwrap();
        self.trains_on();
        Running(child)
    }

    /// Waits until the training has printed more progress.
    pub fn trains_on(&self) {
        let before = self.read("training.log");
        eventually(
            || if self.read("training.log") == before { Err(before.clone()) } else { Ok(()) },
        );
    }

    /// Waits until the training has printed this.
    #[track_caller]
    pub fn logs(&self, text: &str) {
        eventually(|| {
            Some(self.read("training.log")).filter(|log| !log.contains(text)).map_or(Ok(()), Err)
        });
    }

    /// Waits until a process's first records have reached a trace that is being saved.
    #[track_caller]
    pub fn is_recorded_to(&self, name: &str) {
        let path = self.path(&format!("{name}.partial"));
        let has_a_process = || {
            let mut scanner = dltop_trace::format::open(&path).ok()?;
            let mut pieces = std::iter::from_fn(|| scanner.next_piece().ok()?);
            pieces
                .any(|it| matches!(it, Piece::Chunk(it) if it.header.stream != StreamId::SESSION))
                .then_some(())
        };
        eventually(|| has_a_process().ok_or("no process is recorded".into()));
    }

    /// The spools that exist.
    pub fn spools(&self) -> usize {
        let names = fs::read_dir(self.home()).unwrap().map(|entry| entry.unwrap().file_name());
        names.filter(|name| name.to_string_lossy().starts_with("spool-")).count()
    }
}

/// A process that ends with its test.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[derive(Debug)]
pub struct Ran {
    pub status: ExitStatus,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status, out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status.code(), Some(status), "\n{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.out.contains(text), "{text:?} is not in:\n{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn omits(self, text: &str) -> Self {
        assert!(!self.out.contains(text), "{text:?} is in:\n{}", self.out);
        self
    }

    /// Status 2, nothing on standard output, and one line of error that holds `text`.
    #[track_caller]
    pub fn refuses(self, text: &str) {
        let Self { out, err, .. } = self.exits(2);
        assert!(
            out.is_empty() && err.lines().count() == 1 && err.contains(text),
            "{text:?}:\n{out}{err}"
        );
    }

    /// It leaves out the findings that come and go with the machine's speed in any program.
    #[track_caller]
    pub fn json(&self) -> Value {
        let mut json = self.whole_json();
        if let Some(Value::Array(findings)) = json.get_mut("findings") {
            findings.retain(|it| it["rule"] != "python-time" && it["rule"] != "gc-pause");
        }
        json
    }

    #[track_caller]
    pub fn whole_json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}:\n{}", self.out))
    }
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}
