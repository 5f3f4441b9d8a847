//! The spool of a process in a container, whose paths and pid mean something else here.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use dltop_inject::{Handle, Root};
use dltop_trace::Record;
use dltop_trace::format::{Batch, ChunkKind, Decoder, Item, Packer, Piece};

pub struct Contained {
    pid: u32,
    parent: Handle,
    name: OsString,
    spool: Handle,
}

impl Contained {
    /// `folder` is the spool's path as the process knows it.
    pub fn find(pid: u32, folder: &Path) -> io::Result<Self> {
        let root = Root::of(pid)?;
        let (parent, name) =
            folder.parent().zip(folder.file_name()).ok_or(io::ErrorKind::InvalidFilename)?;
        Ok(Self { pid, parent: root.find(parent)?, name: name.into(), spool: root.find(folder)? })
    }

    /// A path by which the spool can be removed. Removing follows no link.
    pub fn path_to_hold(&self) -> PathBuf {
        self.parent.path().join(&self.name)
    }

    /// A path that no link can lead elsewhere, as the files under it are deleted once read.
    pub fn path_to_follow(&self) -> PathBuf {
        self.spool.path()
    }

    /// Gives the process our number for it, by which the screens send it orders.
    pub fn renumber(&self, piece: &mut Piece) -> Result<()> {
        let header = match piece {
            Piece::Chunk(chunk) if chunk.header.kind == ChunkKind::Definitions => chunk.header,
            _ => return Ok(()),
        };
        let (mut batch, mut is_described) = (Batch::default(), false);
        Decoder::default().decode(piece, |item| {
            let Item::Record(_, record) = item else { return };
            let mut record = record.clone();
            if let Record::Process(process) = &mut record {
                process.pid = self.pid;
                is_described = true;
            }
            batch.push(record);
        });
        if is_described {
            *piece = Piece::Chunk(Packer::default().pack(header, &batch)?);
        }
        Ok(())
    }
}
