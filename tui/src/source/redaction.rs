//! Takes the source out of a run, as it is read.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use dltop_loops::Outline;
use dltop_trace::format::{Batch, ChunkKind, Decoder, Item, Packer, Piece};
use dltop_trace::{BlindSpot, NameId, Record, StreamId};

const NO_SOURCE: &str = "The trace holds no source, so `dltop: ignore` comments are not seen, and a \
                         baseline knows its lines by their numbers.";

/// Leaves a [`Skeleton`](dltop_trace::Skeleton) in each file's place, so that loops keep their lines.
#[derive(Default)]
pub struct Redaction {
    /// A file's name says its language. Any other is Python.
    rust_files: HashMap<(StreamId, NameId), Arc<str>>,
    packer: Packer,
}

impl Redaction {
    pub fn apply(&mut self, piece: Piece) -> Result<Piece> {
        let Piece::Chunk(chunk) = &piece else { return Ok(piece) };
        let header = chunk.header;
        if header.kind == ChunkKind::Events && header.stream != StreamId::SESSION {
            return Ok(piece);
        }
        let mut batch = Batch::default();
        Decoder::default().decode(&piece, |item| {
            if let Item::Record(stream, record) = item {
                self.record(stream, record, &mut batch);
            }
        });
        Ok(Piece::Chunk(self.packer.pack(header, &batch)?))
    }

    fn record(&mut self, stream: StreamId, mut record: Record, out: &mut Batch) {
        match &mut record {
            Record::Name(name) if name.text.ends_with(".rs") => {
                self.rust_files.insert((stream, name.id), name.text.clone());
            }
            Record::Source(source) => {
                let path = self.rust_files.get(&(stream, source.file)).map_or("", |path| path);
                record = Outline::parse(path, &source.text).skeleton(source.file).into();
            }
            Record::Process(process) => drop_inline_code(&mut process.command),
            Record::SessionBegin(begin) => {
                drop_inline_code(&mut begin.command);
                out.push(BlindSpot { text: NO_SOURCE.into() }.into());
            }
            _ => {}
        }
        out.push(record);
    }
}

/// `python -c CODE` and `sh -ec CODE` have their source in the command line.
fn drop_inline_code(command: &mut [String]) {
    let mut is_code = false;
    for word in command {
        let flags = word.strip_prefix('-').filter(|flags| flags.len() <= 4);
        let code_follows = flags.is_some_and(|it| !it.starts_with('-') && it.ends_with('c'));
        if std::mem::replace(&mut is_code, code_follows) {
            *word = "…".to_owned();
        } else if word.starts_with("-c") && word.contains([' ', '\n', '(']) {
            *word = "-c…".to_owned();
        }
    }
}
