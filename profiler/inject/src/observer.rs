//! Reads the stacks of another process's Python threads, without stopping it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use dltop_cpython::layout::Layout;
use dltop_cpython::{AddressSpace, Blocks, Code, Gil, Look, Memory, PythonThread, Threads};
use dltop_pytorch_core::{Description, Position};
use dltop_trace::ThreadState;

use crate::Error;
use crate::target::{HIDDEN, numbered, python_symbols, readable_mappings, refusal, status};

/// A thread that changes its frames during a look is looked at again.
const TRIES: usize = 8;
const MAX_CODES: usize = 1 << 15;
/// The GIL is found by this default of Python's, in microseconds.
const SWITCH_INTERVAL: usize = 5000;
const TICK_NS: u64 = 10_000_000;

/// Another process's memory.
#[derive(Clone)]
pub(crate) struct Remote(Arc<File>);

impl Remote {
    pub fn open(pid: u32) -> Result<Self, Error> {
        let file = File::open(format!("/proc/{pid}/mem")).map_err(|error| refusal(pid, error))?;
        Ok(Self(Arc::new(file)))
    }
}

impl AddressSpace for Remote {
    fn copy(&self, address: usize, buffer: &mut [u8]) -> bool {
        self.0.read_exact_at(buffer, address as u64).is_ok()
    }
}

/// One thread at one moment.
#[non_exhaustive]
pub struct SeenThread {
    /// The kernel's number for it, as this process sees that.
    pub id: u32,
    /// Outermost first.
    pub frames: Vec<Description>,
    /// Whether it runs or waits.
    pub state: ThreadState,
    /// The processor time that it has used so far.
    pub processor_ns: u64,
}

/// Looks at a Python process from outside.
pub struct Observer {
    pid: u32,
    threads: Threads<Remote>,
    memory: Blocks<Remote>,
    gil: Option<Gil>,
    codes: HashMap<Position, Code>,
    /// In a container, threads know themselves by other numbers.
    is_in_a_container: bool,
}

impl Observer {
    /// It needs the permission to trace the process, though it does not.
    pub fn open(pid: u32) -> Result<Self, Error> {
        let mappings = readable_mappings(pid)?;
        let names = ["_PyRuntime", "PyCode_Type", "Py_Version", "Py_NewRef"];
        let symbols = python_symbols(pid, &mappings, names).map(|it| it.map(|at| at as usize));
        let [Some(runtime), Some(code_class), version, since_3_10] = symbols else {
            let is_python = mappings.iter().any(|mapping| mapping.path.contains("python"));
            return Err(if is_python { HIDDEN } else { Error::NotPyTorch });
        };
        let space = Remote::open(pid)?;
        let memory = Blocks::new(&space);
        // The version is exported from 3.11 on.
        let minor =
            version.map(|at| memory.half_word(at) >> 16 & 0xff).or(since_3_10.and(Some(10)));
        let layout = minor.and_then(|minor| Layout::of((3, minor)));
        let layout = layout.ok_or(Error::Unfit("its version of Python is not known here"))?;
        let is_in_a_container = status(pid, "NSpid").is_some_and(|ids| ids.contains('\t'));
        let numbers = thread_numbers(pid, is_in_a_container);
        let threads =
            Threads::search(space, layout, [runtime, code_class], |it| numbers.contains_key(&it));
        let threads =
            threads.ok_or(Error::Unfit("its Python's threads are not laid out as expected"))?;
        let gil = threads.find_gil(runtime, SWITCH_INTERVAL);
        Ok(Self { pid, threads, memory, gil, codes: HashMap::new(), is_in_a_container })
    }

    /// Its threads that run Python, the oldest first. There are none once it has ended.
    pub fn look(&mut self) -> Vec<SeenThread> {
        let (mut listed, numbers) = (Vec::new(), thread_numbers(self.pid, self.is_in_a_container));
        self.threads.list(&mut listed);
        let see = |thread: PythonThread| {
            let id = *numbers.get(&thread.os_thread)?;
            let frames =
                (0..TRIES).find_map(|_| self.frames(thread)).filter(|it| !it.is_empty())?;
            let file =
                |name| fs::read_to_string(format!("/proc/{}/task/{id}/{name}", self.pid)).ok();
            let stat = file("stat")?;
            // The second field is a name, which may hold any character.
            let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
            let ticks = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
            let in_call = || dltop_cpython::state_in_call(&file("syscall")?, self.gil);
            let state = match *fields.first()? {
                "R" => ThreadState::Running,
                "T" | "t" => ThreadState::Unknown,
                _ => in_call().unwrap_or(ThreadState::Blocked),
            };
            Some(SeenThread {
                id,
                frames,
                state,
                processor_ns: (ticks(14)? + ticks(15)?) * TICK_NS,
            })
        };
        listed.into_iter().rev().filter_map(see).collect()
    }

    fn frames(&mut self, thread: PythonThread) -> Option<Vec<Description>> {
        let mut look = Look::default();
        self.threads.look(&self.memory, thread, &mut look, || false)?;
        if self.codes.len() >= MAX_CODES {
            self.codes.clear();
        }
        let describe = |position: Position| {
            let start = Position { offset: 0, ..position };
            if !self.codes.contains_key(&start) {
                self.codes.insert(start, self.threads.code(position)?);
            }
            let Code { file, function, lines } = &self.codes[&start];
            let (span, file, function) =
                (lines.at(position.offset)?, file.clone(), function.clone());
            Some(Description {
                file,
                function,
                line: span.line,
                column: span.column,
                end_column: span.end_column,
            })
        };
        look.positions.into_iter().map(describe).collect()
    }
}

/// This namespace's number for each thread, by the number that it knows itself by.
fn thread_numbers(pid: u32, is_in_a_container: bool) -> HashMap<i32, u32> {
    let own = |id: u32| match is_in_a_container {
        true => status(format_args!("{pid}/task/{id}"), "NSpid")?.rsplit('\t').next()?.parse().ok(),
        false => Some(id as i32),
    };
    numbered(&format!("/proc/{pid}/task")).filter_map(|id| Some((own(id)?, id))).collect()
}
