//! What could not be read as it was written.

use dltop_trace::{BlindSpot, Flaw, Record};

const MOST_PLACES: usize = 5;

#[derive(Default)]
pub(crate) struct Losses {
    pub kept: u64,
    pub mended: u64,
    lost: u64,
    /// The first few places of lost events, in bytes of the unpacked file.
    places: Vec<u64>,
    has_more_places: bool,
    /// What is wrong with the file's end, in one clause.
    pub ending: Option<String>,
    /// A bare array may lawfully be left open, which cannot be told from a cut between events.
    pub is_left_open: bool,
    pub stored_bytes: u64,
}

impl Losses {
    pub(super) fn lose(&mut self, place: u64, count: u64) {
        self.lost += count;
        match count {
            0 => {}
            _ if self.places.len() == MOST_PLACES => self.has_more_places = true,
            _ => self.places.push(place),
        }
    }

    /// The flaws and blind spots of the file that is called `name`.
    pub fn records(&self, name: &str) -> Vec<Record> {
        let count = |count: u64| format!("{count} event{}", if count == 1 { "" } else { "s" });
        let mut records = Vec::new();
        if self.lost > 0 {
            let places: Vec<_> = self.places.iter().map(u64::to_string).collect();
            let (lost, places) = (count(self.lost), places.join(", "));
            let more = if self.has_more_places { " and later" } else { "" };
            let text = format!("{name}: {lost} could not be read, at byte {places}{more}");
            records.push(Flaw { text, lost_events: self.lost }.into());
        }
        if let Some(ending) = &self.ending {
            records.push(Flaw { text: format!("{name}: {ending}"), lost_events: 0 }.into());
        }
        if self.mended > 0 {
            let mended = count(self.mended);
            let text = format!(
                "In {name}, the broken JSON of {mended} was mended, so a name may be a little off."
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
