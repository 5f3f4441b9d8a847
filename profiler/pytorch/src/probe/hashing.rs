//! Hashes tensors, to confirm repeats. It can take long, so no lock may be held.

use std::hash::Hasher;
use std::ops::Range;

use dltop_pytorch_core::{Digest, MAX_HASHED_BYTES};
use twox_hash::XxHash3_64;

use super::gpu::reads;
use super::lock::assert_unlocked;
use crate::sys::{Storage, Tensor};

/// The hash of these bytes of a tensor's storage. `None` when they cannot be read, or are too many.
pub fn digest(tensor: Tensor<'_>, span: Range<usize>) -> Option<Digest> {
    assert_unlocked();
    if span.len() > MAX_HASHED_BYTES {
        return None;
    }
    let storage = tensor.storage()?;
    let is_on_host = storage.device().is_cpu();
    let hash = if is_on_host && storage.info().is_foreign {
        hash_foreign(storage, &span)?
    } else {
        XxHash3_64::oneshot(&reads::bytes(storage, span.clone()).ok()?)
    };
    Some(Digest { span, is_on_host, hash })
}

/// Hashes memory that may be unmapped, a piece at a time so that the copy stays in the cache.
fn hash_foreign(storage: Storage<'_>, span: &Range<usize>) -> Option<u64> {
    const PIECE_BYTES: usize = 128 << 10;
    let mut hasher = XxHash3_64::new();
    let mut buffer = vec![0; span.len().min(PIECE_BYTES)];
    for start in span.clone().step_by(PIECE_BYTES) {
        let piece = &mut buffer[..PIECE_BYTES.min(span.end - start)];
        if !storage.copy_to(start, piece) {
            return None;
        }
        hasher.write(piece);
    }
    Some(hasher.finish())
}
