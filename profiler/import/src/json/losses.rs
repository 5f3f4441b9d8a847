//! Counts the events of a file that were lost or repaired.

use dltop_trace::{BlindSpot, Flaw, Record};

const MAX_OFFSETS: usize = 5;

#[derive(Default)]
pub(crate) struct Losses {
    pub kept: u64,
    pub repaired: u64,
    lost: u64,
    /// The first few offsets of lost events, in the decompressed file.
    offsets: Vec<u64>,
    has_more_offsets: bool,
    /// What is wrong with the file's end, in one clause.
    pub ending: Option<String>,
    /// The format allows a bare array to be left open, which looks the same as a cut between
    /// events.
    pub is_left_open: bool,
    pub stored_bytes: u64,
}

impl Losses {
    pub(super) fn lose(&mut self, offset: u64, count: u64) {
        self.lost += count;
        match count {
            0 => {}
            _ if self.offsets.len() == MAX_OFFSETS => self.has_more_offsets = true,
            _ => self.offsets.push(offset),
        }
    }

    /// The flaws and blind spots of the file that is called `name`.
    pub fn records(&self, name: &str) -> Vec<Record> {
        let count = |count: u64| format!("{count} event{}", if count == 1 { "" } else { "s" });
        let mut records = Vec::new();
        if self.lost > 0 {
            let offsets: Vec<_> = self.offsets.iter().map(u64::to_string).collect();
            let (lost, offsets) = (count(self.lost), offsets.join(", "));
            let more = if self.has_more_offsets { " and later" } else { "" };
            let text = format!("{name}: {lost} could not be read, at byte {offsets}{more}");
            records.push(Flaw { text, lost_events: self.lost }.into());
        }
        if let Some(ending) = &self.ending {
            records.push(Flaw { text: format!("{name}: {ending}"), lost_events: 0 }.into());
        }
        if self.repaired > 0 {
            let repaired = count(self.repaired);
            let text = format!(
                "In {name}, the broken JSON of {repaired} was repaired, so a name may be a little off."
            );
            records.push(BlindSpot { text: text.into() }.into());
        }
        if self.is_left_open {
            let text = format!(
                "{name} was never closed, which its format allows: its end may be missing."
            );
            records.push(BlindSpot { text: text.into() }.into());
        }
        records
    }
}
