//! Masks credentials in a run as it is read, and on request removes its source too.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use dltop_loops::SourceOutline;
use dltop_trace::format::{Batch, ChunkKind, Decoder, Item, Packer, Piece};
use dltop_trace::{BlindSpot, NameId, Record, StreamId};

const NO_SOURCE: &str = "The trace holds no source, so `dltop: ignore` comments are not seen, and a \
                         baseline knows its lines by their numbers.";

#[derive(Default)]
pub struct Redaction {
    /// Leaves a [`Skeleton`](dltop_trace::Skeleton) in each file's place, so that loops keep their lines.
    pub drops_source: bool,
    /// The names of the Rust files. Any other source is parsed as Python.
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
        // The decoder does the masking.
        let (mut decoder, mut batch) = (Decoder::default(), Batch::default());
        decoder.decode(&piece, |item| match item {
            Item::Record(stream, record) if self.drops_source => {
                self.without_source(stream, record.clone(), &mut batch);
            }
            Item::Record(_, record) => batch.push(record.clone()),
            _ => {}
        });
        if !self.drops_source && !decoder.has_masked() {
            return Ok(piece);
        }
        Ok(Piece::Chunk(self.packer.pack(header, &batch)?))
    }

    fn without_source(&mut self, stream: StreamId, mut record: Record, out: &mut Batch) {
        match &mut record {
            Record::Name(name) if name.text.ends_with(".rs") => {
                self.rust_files.insert((stream, name.id), name.text.clone());
            }
            Record::Source(source) => {
                let path = self.rust_files.get(&(stream, source.file)).map_or("", |path| path);
                record = SourceOutline::parse(path, &source.text).skeleton(source.file).into();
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

/// `python -c CODE` and `sh -ec CODE` have their source in the command line. A plain word after
/// such a flag is more likely the name of a configuration, which is kept.
fn drop_inline_code(command: &mut [String]) {
    let takes_code = |word: &String| {
        let flags = word.strip_prefix('-').filter(|flags| !flags.starts_with('-'));
        flags.is_some_and(|it| it.starts_with('c') || it.len() <= 4 && it.ends_with('c'))
    };
    let looks_like_code =
        |word: &&mut String| word.contains([' ', '\t', '\n', '(', ';', '"', '\'']);
    let from_the_flag = command.iter_mut().skip_while(|word| !takes_code(word));
    from_the_flag.filter(looks_like_code).for_each(|word| *word = "…".to_owned());
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_code_leaves_a_command() {
        for (command, left) in [
            ("python|-uc|import torch|data", "python|-uc|…|data"),
            ("python|-cprint(1)", "python|…"),
            ("bash|-c|--|python train.py", "bash|-c|--|…"),
            ("python|my train.py|-c|big.yaml", "python|my train.py|-c|big.yaml"),
        ] {
            let mut words: Vec<_> = command.split('|').map(str::to_owned).collect();
            super::drop_inline_code(&mut words);
            assert_eq!(words.join("|"), left);
        }
    }
}
