//! A thread's floating-point and vector registers, as ptrace and as a signal frame have them.

use std::io;

use libc::c_int;

use crate::ptrace::Thread;

/// The register sets of SVE, and of SME's streaming mode and matrix. Each starts with a header.
const NT_ARM_SVE: c_int = 0x405;
const NT_ARM_SSVE: c_int = 0x40b;
const NT_ARM_ZA: c_int = 0x40c;
const HEADER_BYTES: usize = 16;
/// Where a header has the bytes in a vector, and a flag for whether whole vectors follow.
const VECTOR_BYTES: usize = 8;
const FLAGS: usize = 12;
/// Longer vectors would not fit a plain signal frame. No processor has them.
const MAX_VECTOR_BYTES: usize = 64;
const NEON_BYTES: usize = 32 * 16;
const FPSIMD_MAGIC: u32 = 0x4650_8001;
const SVE_MAGIC: u32 = 0x5356_4501;

pub struct Vectors {
    /// The NEON registers, and then the status and the control register.
    neon: Vec<u8>,
    /// Only while the thread uses SVE. A system call, such as the one that it will be made to make,
    /// discards that state.
    sve: Option<Vec<u8>>,
}

impl Vectors {
    pub fn of(thread: Thread) -> io::Result<Self> {
        let in_use = |set| thread.register_set(set).ok().filter(|it| it[FLAGS] & 1 == 1);
        let has_matrix = thread.register_set(NT_ARM_ZA).is_ok_and(|it| size(&it) > HEADER_BYTES);
        let sve = in_use(NT_ARM_SVE).map(|set| set[..size(&set)].to_vec());
        let is_too_long = sve.as_ref().is_some_and(|it| vector_bytes(it) > MAX_VECTOR_BYTES);
        if has_matrix || in_use(NT_ARM_SSVE).is_some() || is_too_long {
            let reason =
                "its main thread has vector registers in use that cannot be saved; try again";
            return Err(io::Error::other(reason));
        }
        Ok(Self { neon: thread.register_set(libc::NT_PRFPREG)?, sve })
    }

    pub fn restore(&self, thread: Thread) -> io::Result<()> {
        match &self.sve {
            Some(sve) => thread.set_register_set(NT_ARM_SVE, sve),
            None => thread.set_register_set(libc::NT_PRFPREG, &self.neon),
        }
    }

    /// The kernel's `fpsimd_context` and `sve_context`.
    pub fn signal_records(&self) -> Vec<u8> {
        let record = |magic: u32, fields: &[u8], registers: &[u8]| {
            let size = (HEADER_BYTES + registers.len()).next_multiple_of(16);
            let header = [magic, size as u32].map(u32::to_ne_bytes);
            let mut record = [header.as_flattened(), fields, registers].concat();
            record.resize(size, 0);
            record
        };
        let (registers, controls) = self.neon.split_at(NEON_BYTES);
        let mut records = record(FPSIMD_MAGIC, &controls[..8], registers);
        if let Some(sve) = &self.sve {
            // There are 32 vectors, and 17 predicates with a bit for each byte of one.
            let bytes = vector_bytes(sve);
            let registers = &sve[HEADER_BYTES..][..32 * bytes + 17 * bytes / 8];
            records.extend(record(SVE_MAGIC, &(bytes as u64).to_le_bytes(), registers));
        }
        records
    }
}

/// The bytes of a register set that are in use, by its header.
fn size(set: &[u8]) -> usize {
    u32::from_le_bytes([set[0], set[1], set[2], set[3]]) as usize
}

fn vector_bytes(set: &[u8]) -> usize {
    u16::from_le_bytes([set[VECTOR_BYTES], set[VECTOR_BYTES + 1]]).into()
}
