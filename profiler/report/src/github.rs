//! Workflow commands, which GitHub Actions shows beside the lines of a pull request.

use crate::{Report, phrases};

impl Report<'_> {
    /// One annotation a line. GitHub shows ten of each level, so the greatest findings come first.
    pub fn github(&self) -> String {
        let mut lines = Vec::new();
        for entry in self.shown() {
            let (file, place) = phrases::anchor(self.review, entry);
            let level = match entry.finding.is_deliberate() {
                true => "notice",
                false if self.fails(entry) => "error",
                false => "warning",
            };
            let title = format!("dltop: {}", entry.finding.rule.name());
            let properties =
                [("file", file), ("line", place.line.max(1).to_string()), ("title", title)];
            lines.push(command(level, &properties, &phrases::message(self.review, entry)));
        }
        let mut say = |level, title: &str, message: &str| {
            lines.push(command(level, &[("title", format!("dltop: {title}"))], message));
        };
        for reading in self.verdict.iter().flat_map(|verdict| &verdict.readings) {
            let level = if reading.passes() { "notice" } else { "error" };
            say(level, &reading.budget.to_string(), &phrases::reading(self.review, reading));
        }
        match self.verdict {
            Some(verdict) if verdict.status() == 3 => {
                say("error", "no verdict", &phrases::conclusion(verdict));
            }
            _ => {
                self.review
                    .summary
                    .flaws
                    .iter()
                    .for_each(|flaw| say("warning", "incomplete", flaw));
            }
        }
        for (kind, note) in phrases::notes(self.review) {
            say(if kind == "warning" { kind } else { "notice" }, kind, &note);
        }
        lines.concat()
    }
}

fn command(level: &str, properties: &[(&str, String)], message: &str) -> String {
    let data = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    let property = |(name, value): &(&str, String)| {
        format!("{name}={}", data(value).replace(':', "%3A").replace(',', "%2C"))
    };
    format!(
        "::{level} {}::{}\n",
        properties.iter().map(property).collect::<Vec<_>>().join(","),
        data(message)
    )
}
