//! The names and the texts of a notebook's cells, which have no files. A forked child inherits them.
//!
//! Ops do not hold the GIL, so each text is taken before it runs. Code is matched to its cell by the
//! address of its line table: all cells under `%%time` share one file name, and a cell that is run
//! again keeps its file name under a new number.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::{env, io};

use dltop_trace::spool::SPOOL_VARIABLE;
use foldhash::HashMap;
use serde::Deserialize;

use super::lock;
use crate::sys::python::CellCode;

/// Later cells have no source.
const MAX_BYTES: usize = 64 << 20;
/// About what an entry of a table takes, besides its contents.
const ENTRY_BYTES: usize = 128;

/// What IPython makes of a cell that starts with `%%`: one call, with the body as a string.
const CELL_MAGIC: &str = "get_ipython().run_cell_magic(";

/// It is not the host's, since cells may run while the probe is being installed.
static CELLS: LazyLock<Mutex<Cells>> = LazyLock::new(Mutex::default);

pub struct Cell {
    /// Its name in the trace, which no other text has.
    pub name: String,
    /// `None` for the call that IPython puts in place of a cell magic.
    pub text: Option<Arc<str>>,
    /// The lines of `text` that come before the one that Python counts as the first.
    pub lines_before: u32,
}

/// A cell that was run before the probe started, from `python/_dltop/cells.py`. The fields are those
/// of [`CellCode`].
#[derive(Deserialize)]
pub struct EarlierCell {
    file: String,
    text: String,
    number: Option<u64>,
    opening: String,
    /// Those of the code that is running now, which the Python side keeps alive.
    line_tables: Vec<usize>,
}

#[derive(Default)]
pub struct Cells {
    by_line_table: HashMap<usize, Arc<Cell>>,
    /// For code that ran before the probe started, or that `torch.compile` has rewritten.
    by_file: HashMap<String, Arc<Cell>>,
    by_text: HashMap<(Option<u64>, Arc<str>), Arc<Cell>>,
    /// How many texts have run under each number.
    counts: HashMap<Option<u64>, u32>,
    /// Tells this kernel's cells from those of the job's other kernels.
    folder: Option<String>,
    bytes: usize,
}

/// No other lock is taken while this one is held.
pub fn lock() -> MutexGuard<'static, Cells> {
    lock::lock(&CELLS)
}

impl Cells {
    /// The cell of a frame, given its line table's address and the name that Python has for its file.
    pub fn find(&self, line_table: usize, file: &str) -> Option<Arc<Cell>> {
        self.by_line_table.get(&line_table).or_else(|| self.by_file.get(file)).cloned()
    }

    pub fn add_running(&mut self, code: &CellCode<'_>) {
        if let Some(cell) = self.add(&code.file, &code.text, code.number, &code.opening) {
            for (address, bytes) in code.keep_line_tables() {
                self.bytes += bytes + ENTRY_BYTES;
                self.by_line_table.insert(address, cell.clone());
            }
        }
    }

    pub fn add_earlier(&mut self, earlier: EarlierCell) {
        let EarlierCell { file, text, number, opening, line_tables } = earlier;
        if (is_named_after_its_text(&file) || !line_tables.is_empty())
            && let Some(cell) = self.add(&file, &text, number, &opening)
        {
            self.by_line_table.extend(line_tables.into_iter().map(|it| (it, cell.clone())));
        }
    }

    fn add(
        &mut self,
        file: &str,
        text: &str,
        number: Option<u64>,
        opening: &str,
    ) -> Option<Arc<Cell>> {
        if self.bytes >= MAX_BYTES {
            return None;
        }
        let cell = if text.starts_with(CELL_MAGIC) && text.trim_end().lines().count() == 1 {
            Arc::new(Cell { name: "<cell magic>".to_owned(), text: None, lines_before: 0 })
        } else {
            self.with_text(text, number, opening)
        };
        if is_named_after_its_text(file)
            && self.by_file.insert(file.to_owned(), cell.clone()).is_none()
        {
            self.bytes += file.len() + ENTRY_BYTES;
        }
        Some(cell)
    }

    fn with_text(&mut self, text: &str, number: Option<u64>, opening: &str) -> Arc<Cell> {
        let heading = heading(opening);
        let text: Arc<str> = (heading.clone() + &text.replace("\r\n", "\n")).into();
        if let Some(known) = self.by_text.get(&(number, text.clone())) {
            return known.clone();
        }
        let folder = self.folder.get_or_insert_with(claim_a_folder);
        let count = self.counts.entry(number).and_modify(|count| *count += 1).or_insert(1);
        let name = match (number, count) {
            (Some(number), 1) => format!("{folder}Cell In[{number}]"),
            (Some(number), count) => format!("{folder}Cell In[{number}] #{count}"),
            (None, count) => format!("{folder}Cell #{count}"),
        };
        let lines_before = heading.lines().count() as u32;
        let cell = Arc::new(Cell { name, text: Some(text.clone()), lines_before });
        self.bytes += text.len() + ENTRY_BYTES;
        self.by_text.insert((number, text), cell.clone());
        cell
    }
}

/// The blank lines and the cell magics that IPython takes off the top of a cell, as Python. With them
/// put back, lines have the numbers that the notebook shows.
fn heading(opening: &str) -> String {
    let lines = opening.lines().map(str::trim);
    let lines = lines.take_while(|line| line.is_empty() || line.starts_with("%%"));
    lines
        .map(|line| if line.is_empty() { "\n".to_owned() } else { format!("# {line}\n") })
        .collect()
}

/// Whether the name holds a hash of the cell, as `<ipython-input-3-2e4f>` and
/// `/tmp/ipykernel_12/4093.py` do. Any other may be the name of several cells.
fn is_named_after_its_text(file: &str) -> bool {
    let (folder, name) = file.rsplit_once('/').unwrap_or_default();
    let is_hash = name.strip_suffix(".py").is_some_and(|stem| stem.parse::<u32>().is_ok());
    file.contains("ipython-input-") || folder.contains("/ipykernel_") && is_hash
}

/// Every kernel counts from `In[1]`, and a trace has one text for each name. So those after the job's
/// first put their cells in a folder, whose number they take by making a file in the spool.
fn claim_a_folder() -> String {
    let Some(spool) = env::var_os(SPOOL_VARIABLE).map(PathBuf::from) else { return String::new() };
    let is_taken = |number: &u32| {
        let claim = File::create_new(spool.join(format!("kernel-{number}")));
        claim.is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
    };
    match (1..).take_while(is_taken).last() {
        Some(last) => format!("kernel {}/", last + 1),
        None => String::new(),
    }
}
