//! The `.dltrace` format: a header, then checksummed, compressed chunks of records.
//!
//! `docs/trace-format.md` specifies it. MCAP was the alternative; it puts 31 bytes of fixed fields
//! on each message, where a whole op here takes fewer, and its index exists only in a finished file.

mod chunk;
mod chunks;
mod codec;
mod decoder;
mod error;
mod frequent;
mod header;
mod scanner;

pub use chunk::{Chunk, ChunkHeader, ChunkKind, MAX_CHUNK_BYTES, Packer};
pub use chunks::Chunks;
pub use codec::{Batch, read_records};
pub use decoder::{Decoder, Item};
pub use error::OpenError;
pub use header::{FILE_HEADER, FORMAT_VERSION, open, open_stream, starts_a_trace};
pub use scanner::{Piece, Scanner};
