//! Prints every record of a trace: `cargo run -p dltop-trace --example dump FILE`.

use std::error::Error;
use std::io::{self, Write};

use dltop_trace::format::{self, Decoder};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: dump FILE")?;
    let mut scanner = format::open(path.as_ref())?;
    let mut decoder = Decoder::default();
    let mut out = io::BufWriter::new(io::stdout().lock());
    while let Some(piece) = scanner.next_piece()? {
        let mut lines = String::new();
        decoder.decode(&piece, |item| lines += &format!("{item:?}\n"));
        out.write_all(lines.as_bytes())?;
    }
    Ok(out.flush()?)
}
