//! Names for files and lines that hold in any checkout and any environment.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use dltop_analysis::Place;
use dltop_loops::SourceOutline;

/// The checkout that dltop runs in.
#[derive(Debug)]
pub struct Project {
    root: PathBuf,
    folder: PathBuf,
    /// By the address of the text, which the `Arc` keeps from being reused.
    outlines: RefCell<HashMap<usize, Parsed>>,
}

type Parsed = (Arc<str>, Rc<SourceOutline>);

/// What a line is known by when its number, its checkout and its environment have all changed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct LineKey {
    /// Its file, as [`Project::path`] gives it.
    pub file: String,
    /// The function around it.
    pub function: String,
    /// Its code, with no comment and single spaces. Without a source, `line 12`.
    pub code: String,
}

impl LineKey {
    /// Whether it holds the line's code. Without source it holds the line's number.
    pub(crate) fn has_code(&self) -> bool {
        self.code.strip_prefix("line ").is_none_or(|number| number.parse::<u32>().is_err())
    }

    /// Whether both name one line. One path may be the end of the other, for a trace or a baseline
    /// may have been made from another folder.
    pub fn matches(&self, other: &Self) -> bool {
        let [a, b] = [self, other].map(|key| Path::new(&key.file));
        let tokens = |key: &Self| key.code.replace(' ', "");
        self.function == other.function
            && (a.ends_with(b) || b.ends_with(a))
            && tokens(self) == tokens(other)
    }
}

impl Project {
    /// The repository around `folder`; outside any, the folder of `settings_file` or `folder` itself.
    pub fn around(folder: &Path, settings_file: Option<&Path>) -> Self {
        let repository = folder.ancestors().find(|above| above.join(".git").exists());
        let root = repository.or(settings_file.and_then(Path::parent)).unwrap_or(folder);
        Self { root: root.to_owned(), folder: folder.to_owned(), outlines: RefCell::default() }
    }

    /// A file's path from the root of the repository, or from the folder that a library is
    /// installed in. For any other file, its name alone.
    pub fn path(&self, file: &str) -> String {
        let name = || file.rsplit('/').next().unwrap_or(file).to_owned();
        library_path(file).or_else(|| self.own_path(file)).unwrap_or_else(name)
    }

    /// A file's path from the root, if the repository has it. The trace may come from another
    /// checkout, so the longest end of the path that is a file here is taken.
    pub fn own_path(&self, file: &str) -> Option<String> {
        if library_path(file).is_some() {
            return None;
        }
        let here = self.folder.join(file);
        let mut parts = Vec::new();
        for part in if here.is_file() { &here } else { Path::new(file) }.components() {
            match part {
                Component::Normal(name) => parts.push(name),
                Component::ParentDir => _ = parts.pop(),
                _ => {}
            }
        }
        let whole = Path::new("/").join(parts.iter().collect::<PathBuf>());
        // Every file is inside `/`, so that root says nothing.
        let inside = self.root.parent().and(whole.strip_prefix(&self.root).ok());
        let mut ends = (0..parts.len()).map(|start| parts[start..].iter().collect::<PathBuf>());
        let found =
            inside.map(Path::to_owned).or_else(|| ends.find(|end| self.root.join(end).is_file()));
        Some(found?.to_string_lossy().into_owned())
    }

    /// A file's path from `folder`, which is in the repository.
    pub(crate) fn path_from(&self, folder: &Path, file: &str) -> Option<PathBuf> {
        let file = self.root.join(self.own_path(file)?);
        let (levels, shared) =
            folder.ancestors().enumerate().find(|(_, above)| file.starts_with(above))?;
        Some(PathBuf::from("../".repeat(levels)).join(file.strip_prefix(shared).ok()?))
    }

    /// The name of a line that stays the same when the line moves.
    pub fn key(&self, place: &Place) -> LineKey {
        let code = place.source.as_ref().zip(place.text()).map(|(source, line)| {
            let outline = self.outline(&place.file, source);
            let comment = outline.comments().iter().find(|comment| comment.line == place.line);
            let code =
                comment.and_then(|comment| line.get(..comment.column as usize - 1)).unwrap_or(line);
            code.split_whitespace().collect::<Vec<_>>().join(" ")
        });
        let numbered = self.key_by_number(place);
        match code {
            // A cell's number moves as a line's does.
            Some(code) if place.is_in_a_cell() => LineKey { file: "Cell".into(), code, ..numbered },
            Some(code) => LineKey { code, ..numbered },
            None => numbered,
        }
    }

    /// The name that a line has in a trace without source.
    pub fn key_by_number(&self, place: &Place) -> LineKey {
        LineKey {
            file: self.path(&place.file),
            function: place.function.as_deref().unwrap_or_default().to_owned(),
            code: format!("line {}", place.line),
        }
    }

    pub(crate) fn outline(&self, file: &str, source: &Arc<str>) -> Rc<SourceOutline> {
        let parse = || (source.clone(), Rc::new(SourceOutline::parse(file, source)));
        self.outlines.borrow_mut().entry(source.as_ptr().addr()).or_insert_with(parse).1.clone()
    }
}

/// The path of an installed Python package's file or a downloaded crate's, without its version.
fn library_path(file: &str) -> Option<String> {
    let python = ["/site-packages/", "/dist-packages/"]
        .into_iter()
        .find_map(|folder| file.rsplit_once(folder));
    if let Some((_, inner)) = python {
        return Some(inner.to_owned());
    }
    let mut parts = file.split_once("/registry/src/")?.1.splitn(3, '/').skip(1);
    let package = parts.next()?;
    let inner = parts.next()?;
    let (name, _) = package.split_once('.')?.0.rsplit_once('-')?;
    Some(format!("{name}/{inner}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_lose_the_checkout_and_the_environment() {
        let project = Project::around(Path::new(env!("CARGO_MANIFEST_DIR")), None);
        let project = Project { root: project.folder.clone(), ..project };
        for (file, path) in [
            ("src/project.rs", "src/project.rs"),
            ("/builds/42/other/src/../src/project.rs", "src/project.rs"),
            ("/opt/env/lib/python3.12/site-packages/timm/layers/conv.py", "timm/layers/conv.py"),
            ("/opt/cargo/registry/src/index-1f/my-net-0.3.1/src/lib.rs", "my-net/src/lib.rs"),
            ("/elsewhere/train.py", "train.py"),
        ] {
            assert_eq!(project.path(file), path);
        }
    }
}
