//! The evidence of `repeated-load`, and its wording.

use std::sync::Arc;

use dltop_frameworks::Optimization;
use serde::Serialize;

use crate::finding::Details;
use crate::{Advice, Finding, Remedy, text};

/// Why a load is needless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Kind {
    /// A process loads the file again.
    Again,
    /// Workers load what the workers before them had loaded.
    NewWorkers,
    /// Workers load what their parent has loaded at the same line.
    AfterParent,
    /// A process warms a resource up and never uses it.
    Unused,
}

#[derive(Debug, Serialize)]
pub(super) struct Reloads {
    pub kind: Kind,
    /// The costliest file.
    pub file: Arc<str>,
    /// The first few of all `file_count` files.
    pub files: Vec<Arc<str>>,
    pub file_count: u64,
    /// The needless loads of the whole run.
    pub loads: u64,
    /// Whether these are named resources of the runtime, and not files.
    pub is_resource: bool,
}

impl Details for Reloads {
    fn advice(&self, finding: &Finding) -> Advice {
        let label = if finding.kept_bytes > 0.0 {
            format!("loads {}", text::bytes(finding.kept_bytes))
        } else {
            "loads it".to_owned()
        };
        let hint = match self.kind {
            Kind::Again => "load it once",
            Kind::NewWorkers => "keep the workers",
            Kind::AfterParent => "load it in one place",
            Kind::Unused => "load it on first use",
        };
        let evidence = if self.is_resource {
            "its recipe was the same each time"
        } else {
            "its size, inode and time of change were the same each time"
        };
        let assumption = if self.kind == Kind::NewWorkers {
            "the dataset needs nothing new from the parent between epochs: lasting workers keep \
             their first copy of it"
        } else {
            "the program does not change what it has loaded, and need not notice a change to the file"
        };
        Advice::new(self.title(), label)
            .help(hint, self.suggestion(finding))
            .mark(finding.the_loop(), "it never changes in this loop")
            .note("reads", self.files.join("; "))
            .note("evidence", evidence)
            .note("assumes", assumption)
    }
}

impl Reloads {
    fn title(&self) -> String {
        let name = self.file.rsplit('/').next().unwrap_or_default();
        let times = text::times(self.loads as f64);
        match self.kind {
            Kind::Again if self.file_count > 1 => {
                let others = text::plural(self.file_count - 1, "other file");
                format!("`{name}` and {others} are loaded again, unchanged, {times}")
            }
            Kind::Again => format!("`{name}` is loaded again, unchanged, {times}"),
            Kind::NewWorkers => {
                format!("each epoch's new workers load `{name}` again, {times} so far")
            }
            Kind::AfterParent => {
                format!("workers load `{name}` again after their parent, {times} so far")
            }
            Kind::Unused => format!("`{name}` is warmed up in a process that never uses it"),
        }
    }

    fn suggestion(&self, finding: &Finding) -> String {
        let switch = Optimization::WarmUp.switch();
        let suggestion = match (self.kind, &finding.remedy, finding.the_loop()) {
            (Kind::Unused, ..) => {
                &format!("let it load on first use ({switch}), so that only the workers do")
            }
            (Kind::AfterParent, ..) => {
                "let the workers keep the parent's copy; or, if the parent never uses it, load it \
                 in lasting workers alone"
            }
            (Kind::NewWorkers, ..) if self.is_resource => {
                "keep the workers from one epoch to the next"
            }
            (Kind::NewWorkers, ..) => finding.framework().idioms().persist_workers,
            _ if finding.is_absorbed() => {
                "nothing, while warm-up once is on: all threads share one copy"
            }
            (_, Remedy::Enable { .. }, _) => &format!("share one copy in the process ({switch})"),
            (_, Remedy::KeepUntilChanged, _) => {
                "keep the last file that was loaded, and load only when another is wanted"
            }
            (_, Remedy::Hoist { .. }, Some(the_loop)) => {
                &format!("load it once, above {}, and keep it", finding.near(the_loop))
            }
            _ if finding.is_in_input => {
                "load it once, when the dataset is made or on first use, and keep it"
            }
            _ => "load it once, and keep it",
        };
        suggestion.to_owned()
    }
}
