//! Finds the traces among some files and folders, and which of them belong together.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::error::Cause;
use crate::input::{Format, Input};
use crate::{Error, Job, Progress};

/// The traces to read. Every file has been opened and checked, so that a mistake shows at once.
#[non_exhaustive]
pub struct Plan {
    /// The jobs, which can run in parallel.
    pub jobs: Vec<Job>,
    /// The jobs' combined progress.
    pub progress: Progress,
}

impl Plan {
    /// Plans to read files, the traces in folders, and for `-`, standard input.
    pub fn new(paths: &[PathBuf]) -> Result<Self, Error> {
        let (mut inputs, mut left_out) = (Vec::new(), Vec::new());
        for path in paths {
            match path.is_dir() {
                true => inputs.extend(traces_in(path, &mut left_out)?),
                false => inputs.push(Input::at(path)?),
            }
        }
        let mut seen = HashSet::new();
        inputs.retain(|input| input.path.canonicalize().map_or(true, |path| seen.insert(path)));
        let title = match paths {
            [path] if path.as_os_str() != "-" => path.display().to_string(),
            _ => inputs.iter().take(3).map(Input::name).collect::<Vec<_>>().join(", "),
        };
        Ok(Self::of(inputs, &title, left_out))
    }

    /// Plans to read one trace from memory or a pipe. `name` is for messages.
    pub fn of_stream(name: &str, stream: impl Read + Send + 'static) -> Result<Self, Error> {
        Ok(Self::of(vec![Input::of(name.as_ref(), Box::new(stream), None)?], name, Vec::new()))
    }

    fn of(inputs: Vec<Input>, title: &str, mut left_out: Vec<String>) -> Self {
        let progress = Progress::default();
        inputs.iter().for_each(|input| progress.expect(input.size.unwrap_or(0)));
        let (nodes, others): (Vec<_>, Vec<_>) =
            inputs.into_iter().partition(|input| matches!(input.format, Format::Nodes(_)));
        let mut pairs: Vec<_> = others.into_iter().map(|input| (input, None)).collect();
        for input in nodes {
            match partner(&input, &pairs) {
                Some(at) => pairs[at].1 = Some(input),
                None => pairs.push((input, None)),
            }
        }
        let job = |(number, (input, nodes))| Job {
            number,
            title: title.to_owned(),
            input,
            nodes,
            left_out: std::mem::take(&mut left_out),
        };
        Self { jobs: (0..).zip(pairs).map(job).collect(), progress }
    }
}

/// The Kineto trace of an execution trace's process. Machines can share a pid, and then the file
/// with the most similar name is chosen.
fn partner(nodes: &Input, pairs: &[(Input, Option<Input>)]) -> Option<usize> {
    let Format::Nodes(pid @ Some(_)) = nodes.format else { return None };
    let numbers = |input: &Input| {
        let name = input.name();
        let numbers = name.split(|it: char| !it.is_ascii_digit()).filter(|it| !it.is_empty());
        numbers.map(str::to_owned).collect::<HashSet<_>>()
    };
    let similarity = |other: &Input| {
        let [own, theirs] = [nodes, other].map(|input| input.path.as_os_str().as_encoded_bytes());
        let prefix = own.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        (numbers(nodes).intersection(&numbers(other)).count(), prefix)
    };
    let is_free = |&at: &usize| pairs[at].0.format == Format::Events(pid) && pairs[at].1.is_none();
    (0..pairs.len()).rev().filter(is_free).max_by_key(|&at| similarity(&pairs[at].0))
}

/// The files in a folder, without the hidden ones: macOS leaves `._run.dltrace` about.
fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let is_listed = |path: &PathBuf| {
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !hidden && path.is_file()
    };
    let mut paths =
        Vec::from_iter(fs::read_dir(folder)?.flatten().map(|it| it.path()).filter(is_listed));
    paths.sort();
    Ok(paths)
}

/// Whether a trace is still being written, or its recording was killed.
pub fn is_partial(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "partial")
}

/// dltop's own traces in a folder, by their names up to `.dltrace`. Where a later run has not replaced
/// a trace, because it goes on, was killed or has failed, its file stands in for that trace.
pub fn native_traces(folder: &Path) -> io::Result<BTreeMap<String, PathBuf>> {
    let mut traces = BTreeMap::<_, PathBuf>::new();
    let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    for path in files_in(folder)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some((stem, rest)) = name.rsplit_once(".dltrace") else { continue };
        let key = match rest {
            ".gz" | ".zst" => name.to_string(),
            "" | ".failed" => stem.to_owned(),
            _ if is_partial(&path) => stem.to_owned(),
            _ => continue,
        };
        if traces.get(&key).is_none_or(|other| modified(&path) > modified(other)) {
            traces.insert(key, path);
        }
    }
    Ok(traces)
}

/// A folder's `.dltrace` files, or if it has none, its other traces. Exports often lie beside
/// `.dltrace` files, and configuration and logs beside any trace.
fn traces_in(folder: &Path, left_out: &mut Vec<String>) -> Result<Vec<Input>, Error> {
    let named = |error| Error::new(folder, error);
    let ends = |path: &PathBuf, ending: &str| {
        path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes())
    };
    let mut paths = Vec::from_iter(native_traces(folder).map_err(named)?.into_values());
    let is_native = paths.iter().any(|path| !ends(path, ".gz") && !ends(path, ".zst"));
    if !is_native {
        paths = files_in(folder).map_err(named)?;
        paths.retain(|path| !is_partial(path));
    }
    let mut leave_out = |path: &Path, cause: &str| {
        let name = path.file_name().unwrap_or_default().display();
        left_out.push(format!("{name} was left out: {cause}"));
    };
    let (mut inputs, mut first_failure) = (Vec::new(), None);
    for (path, input) in
        paths.iter().zip(paths.par_iter().map(|path| Input::at(path)).collect::<Vec<_>>())
    {
        let has_trace_extension = [".json", ".gz", ".zst"].iter().any(|it| ends(path, it));
        let is_other = |error: &Error| {
            matches!(error.cause(), Some(Cause::Foreign(_))) || !has_trace_extension
        };
        match input {
            Ok(input) => inputs.push(input),
            Err(error) if !is_native && is_other(&error) => {}
            // A rank that was killed leaves an empty file, which must not hide the others.
            Err(error) => {
                leave_out(
                    path,
                    &error.cause().map_or("it cannot be opened".into(), Cause::to_string),
                );
                first_failure.get_or_insert(error);
            }
        }
    }
    match inputs.is_empty() {
        true => Err(first_failure.unwrap_or_else(|| Error::new(folder, Cause::EmptyFolder))),
        false => Ok(inputs),
    }
}
