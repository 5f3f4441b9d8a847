//! Needless loads in words.

use super::{Kind, Waste};
use crate::{Advice, Finding, text};

pub(super) fn on(kind: Kind, finding: &Finding, waste: &Waste<'_>) -> Advice {
    let &Waste { file: (file, _), loads, loaded, .. } = waste;
    let is_resource = loaded.files.iter().any(|(_, tally)| tally.is_resource);
    let (name, times) = (file.rsplit('/').next().unwrap_or(file), text::times(loads as f64));
    let mut assumes =
        "the program does not change what it has loaded, and need not notice a change to the file";
    let (title, suggestion, hint) = match kind {
        Kind::Unused => (
            format!("`{name}` is warmed up in a process that never uses it"),
            "let it load on first use (`warm-up` in DLTOP_OPTIMIZE), so that only the workers do"
                .to_owned(),
            "load it on first use",
        ),
        Kind::AfterParent => (
            format!("workers load `{name}` again after their parent, {times} so far"),
            "let the workers keep the parent's copy; or, if the parent never uses it, load it in lasting workers alone".to_owned(),
            "load it in one place",
        ),
        Kind::NewWorkers => {
            assumes = "the dataset needs nothing new from the parent between epochs: lasting workers keep their first copy of it";
            let remedy = match is_resource {
                true => "keep the workers from one epoch to the next",
                false => {
                    "pass `persistent_workers=True` to the DataLoader, or load it in the parent before the workers are forked"
                }
            };
            (
                format!("each epoch's new workers load `{name}` again, {times} so far"),
                remedy.to_owned(),
                "keep the workers",
            )
        }
        Kind::Again => {
            let remedy = match finding.the_loop() {
                _ if finding.is_absorbed() => {
                    "nothing, while warm-up once is on: all threads share one copy".to_owned()
                }
                _ if is_resource => {
                    "share one copy in the process (`warm-up` in DLTOP_OPTIMIZE)".to_owned()
                }
                _ if loaded.reads_samples => {
                    "keep the last file that was loaded, and load only when another is wanted"
                        .to_owned()
                }
                _ if finding.is_in_input => {
                    "load it once, when the dataset is made or on first use, and keep it".to_owned()
                }
                Some(above) => format!("load it once, above {}, and keep it", finding.near(above)),
                None => "load it once, and keep it".to_owned(),
            };
            let others = text::plural(waste.files.len() as u64 - 1, "other file");
            let subject = if waste.files.len() > 1 { format!("`{name}` and {others} are") } else { format!("`{name}` is") };
            (format!("{subject} loaded again, unchanged, {times}"), remedy, "load it once")
        }
    };
    let evidence = if is_resource {
        "its recipe was the same each time"
    } else {
        "its size, inode and time of change were the same each time"
    };
    Advice {
        title,
        label: if finding.kept_bytes > 0.0 {
            format!("loads {}", text::bytes(finding.kept_bytes))
        } else {
            "loads it".to_owned()
        },
        suggestion,
        hint: hint.to_owned(),
        marks: finding
            .the_loop()
            .iter()
            .map(|&at| (at.clone(), "it never changes in this loop".to_owned()))
            .collect(),
        notes: vec![
            (
                "reads",
                waste.files.iter().take(8).map(|file| &***file).collect::<Vec<_>>().join("; "),
            ),
            ("evidence", evidence.to_owned()),
            ("assumes", assumes.to_owned()),
        ],
        absorber: "warm-up once",
    }
}
