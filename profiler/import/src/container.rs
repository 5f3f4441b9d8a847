//! Decompresses gzip and zstd, which are recognised by their first bytes.

use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{ALWAYS_ALLOWED_BYTES, Cause, MAX_EXPANSION};

/// A browser may compress a compressed file again as it downloads it.
const MAX_LAYERS: usize = 2;
/// Enough to see the magic bytes of a tar archive.
const SNIFFED_BYTES: u64 = 512;

type Reader = Box<dyn Read + Send>;

/// The decompressed contents of a file. A decompression error ends them, and is kept in `damage`.
pub(crate) struct Contents {
    reader: Reader,
    /// The first bytes, which `read` still returns.
    pub start: Vec<u8>,
    pub damage: Option<String>,
    is_compressed: bool,
    stored_bytes: Arc<AtomicU64>,
    unpacked_bytes: u64,
}

impl Contents {
    pub fn open(file: Reader) -> Result<Self, Cause> {
        let stored_bytes = Arc::new(AtomicU64::new(0));
        let mut contents = Self {
            reader: Box::new(CountingReader(file, stored_bytes.clone())),
            start: Vec::new(),
            damage: None,
            is_compressed: false,
            stored_bytes,
            unpacked_bytes: 0,
        };
        for layer in 0.. {
            let mut start = Vec::new();
            (&mut contents).take(SNIFFED_BYTES).read_to_end(&mut start)?;
            let rest =
                if contents.damage.is_some() { Box::new(io::empty()) } else { contents.reader };
            let whole = Cursor::new(start.clone()).chain(rest);
            contents.reader = match start[..] {
                [0x1f, 0x8b, ..] if layer < MAX_LAYERS => {
                    Box::new(flate2::read::MultiGzDecoder::new(whole))
                }
                // The second is the skippable frame with which parallel compressors begin.
                [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]
                    if layer < MAX_LAYERS =>
                {
                    Box::new(zstd::Decoder::new(whole)?)
                }
                _ => {
                    contents.reader = Box::new(whole);
                    contents.start = start;
                    break;
                }
            };
            contents.is_compressed = true;
        }
        Ok(contents)
    }

    /// A live count of the bytes read from the file, before decompression.
    pub fn stored_bytes(&self) -> Arc<AtomicU64> {
        self.stored_bytes.clone()
    }
}

impl Read for Contents {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.reader.read(buffer) {
            Err(error) if self.is_compressed && error.raw_os_error().is_none() => {
                let is_cut = error.kind() == io::ErrorKind::UnexpectedEof;
                let state =
                    if is_cut { "cut short".to_owned() } else { format!("damaged ({error})") };
                let at = self.stored_bytes.load(Relaxed);
                self.damage.get_or_insert(format!("its compressed data is {state} by byte {at}"));
                self.reader = Box::new(io::empty());
                0
            }
            read => read?,
        };
        self.unpacked_bytes += count as u64;
        let allowed = self.stored_bytes.load(Relaxed).saturating_mul(MAX_EXPANSION);
        if self.unpacked_bytes > allowed.max(ALWAYS_ALLOWED_BYTES) {
            return Err(io::Error::other(Cause::Expands));
        }
        Ok(count)
    }
}

struct CountingReader(Reader, Arc<AtomicU64>);

impl Read for CountingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| _ = self.1.fetch_add(count as u64, Relaxed))
    }
}
