//! Writes a trace for other tools, in bounded memory.
//!
//! A trace is read twice. A [`Survey`] first learns when it began, which of its steps count and whose
//! names to leave out. An [`Export`] then writes each event as it comes.
//!
//! ```no_run
//! use dltop_export::{Export, Survey};
//! # let items: Vec<dltop_trace::format::Item<'_>> = Vec::new();
//!
//! let (mut analysis, mut survey) = (dltop_analysis::Analysis::default(), Survey::default());
//! for &item in &items {
//!     analysis.feed_and_observe(item, &mut |id, event, context| survey.note(id, event, context));
//! }
//! analysis.finish();
//! let mut export = Export::chrome(survey, std::io::stdout());
//! items.into_iter().try_for_each(|item| export.write(item))?;
//! export.finish(&analysis.summary())?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod chrome;
mod folded;
mod parquet;
mod steps;
mod stream;
mod survey;

use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::path::Path;

use dltop_analysis::resolve::{Context, Event};
use dltop_analysis::{Analysis, Definitions, Summary};
use dltop_trace::format::Item;
use dltop_trace::{Sample, StreamId};
use foldhash::HashMap;

use stream::Stream;
pub use survey::Survey;

trait Format {
    /// Is called before a process's first event.
    fn begin(&mut self, stream: &Stream) -> io::Result<()>;

    fn event(
        &mut self,
        stream: &Stream,
        event: &Event,
        definitions: &Definitions,
    ) -> io::Result<()>;

    fn sample(&mut self, stream: &Stream, sample: &Sample, context: &Context) -> io::Result<()>;

    fn finish(
        &mut self,
        streams: &HashMap<StreamId, Stream>,
        summary: &Summary,
        survey: &Survey,
    ) -> io::Result<()>;
}

/// An export that is being written.
pub struct Export<'a> {
    format: Box<dyn Format + 'a>,
    survey: Survey,
    analysis: Analysis,
    streams: HashMap<StreamId, Stream>,
}

impl<'a> Export<'a> {
    /// Chrome's trace event format, for Perfetto.
    pub fn chrome(survey: Survey, out: impl Write + 'a) -> Self {
        Self::new(survey, chrome::Chrome::new(out))
    }

    /// Folded stacks, for flame graphs. Where kernels were timed, they have the kernels' time.
    pub fn folded(survey: Survey, out: impl Write + 'a) -> Self {
        Self::new(survey, folded::Folded::new(out, false))
    }

    /// The same with the host's time in any case.
    pub fn folded_host(survey: Survey, out: impl Write + 'a) -> Self {
        Self::new(survey, folded::Folded::new(out, true))
    }

    /// Parquet tables, each in a folder of its own under `folder`, partitioned by rank.
    pub fn parquet(survey: Survey, folder: &Path) -> Self {
        Self::new(survey, parquet::Tables::new(folder))
    }

    /// What [`Export::chrome`] starts with, which tells its files from other tools' traces.
    pub const CHROME_START: &'static str = chrome::START;

    /// The folders that [`Export::parquet`] makes.
    pub const TABLES: [&'static str; 6] = parquet::TABLES;

    /// Takes in the next thing read from the trace.
    pub fn write(&mut self, item: Item) -> io::Result<()> {
        let Self { format, survey, analysis, streams } = self;
        let mut write = |id, event: &Event, context: &Context| {
            let number = streams.len() as u64;
            let stream = match streams.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let stream = new.insert(Stream::new(number, id, &context.process, survey));
                    format.begin(stream)?;
                    stream
                }
            };
            stream.before(event, context, survey);
            match event {
                Event::Sample(sample) => format.sample(stream, sample, context)?,
                _ => format.event(stream, event, &context.definitions)?,
            }
            stream.after(event);
            Ok(())
        };
        let mut outcome = Ok(());
        analysis.feed_and_observe(item, &mut |id, event, context| {
            if outcome.is_ok() {
                outcome = write(id, event, context);
            }
        });
        outcome
    }

    /// Writes what is left. `summary` is that of the first reading.
    pub fn finish(mut self, summary: &Summary) -> io::Result<()> {
        self.format.finish(&self.streams, summary, &self.survey)
    }

    fn new(survey: Survey, format: impl Format + 'a) -> Self {
        let (analysis, streams) = Default::default();
        Self { format: Box::new(format), survey, analysis, streams }
    }
}
