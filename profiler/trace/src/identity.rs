//! Value identity: the one definition of when two computations give the same value.

use std::sync::atomic::{AtomicU64, Ordering};

use twox_hash::XxHash3_128;

/// Identifies a value by lineage: the op that made it, that op's arguments, and its inputs'
/// identities.
///
/// Addresses and version counters cannot serve as identities: allocators reuse addresses, and
/// several kinds of write leave the counter alone. An identity means something only inside one
/// process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity(u128);

impl Identity {
    /// A value equal to no other: random, uninitialised, a trainable leaf, or from outside.
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed).into())
    }

    /// The identity of the `index`th result of the computation that has this identity.
    pub fn output(self, index: usize) -> Self {
        if index == 0 {
            return self;
        }
        IdentityHasher::new("output").input(self).int(index as i64).finish()
    }

    /// The identity as a number, to carry it in a `tracing` field.
    pub const fn to_bits(self) -> u128 {
        self.0
    }

    /// The inverse of [`Identity::to_bits`].
    pub const fn from_bits(bits: u128) -> Self {
        Self(bits)
    }
}

/// Builds the [`Identity`] of a computation out of everything that decides its result.
///
/// Arguments are typed and compared by bits, so `1`, `1.0` and `true` differ, as do `0.0` and `-0.0`.
///
/// ```
/// use dltop_trace::{Identity, IdentityHasher};
///
/// let (a, b) = (Identity::fresh(), Identity::fresh());
/// let sum = |x, y| IdentityHasher::new("add").commutative(x, y).finish();
/// assert_eq!(sum(a, b), sum(b, a));
/// assert_ne!(sum(a, b), sum(a, a));
/// ```
#[derive(Clone, Debug)]
pub struct IdentityHasher {
    bytes: [u8; BUFFER_BYTES],
    length: usize,
}

/// Up to this length, XXH3 needs no set-up.
const BUFFER_BYTES: usize = 240;

#[repr(u8)]
enum Tag {
    None,
    Bool,
    Int,
    Float,
    Text,
    List,
    Input,
    /// The hash of a full buffer, which stands for it.
    Earlier,
}

impl IdentityHasher {
    /// Starts the identity of a call to `op`.
    #[inline]
    pub fn new(op: &str) -> Self {
        let mut hasher = Self { bytes: [0; BUFFER_BYTES], length: 0 };
        hasher.text(op.as_bytes());
        hasher
    }

    /// Adds an input value.
    #[inline]
    pub fn input(&mut self, value: Identity) -> &mut Self {
        self.push(Tag::Input, &value.0.to_le_bytes())
    }

    /// Adds two inputs whose order does not change the result.
    pub fn commutative(&mut self, left: Identity, right: Identity) -> &mut Self {
        self.input(left.min(right)).input(left.max(right))
    }

    /// Adds the part of an input's memory that the op sees, and in which order.
    ///
    /// The stride of an axis of length one addresses nothing, so it is left out.
    pub fn view(&mut self, offset: i64, axes: impl IntoIterator<Item = (i64, i64)>) -> &mut Self {
        for (length, stride) in axes {
            self.int(length).int(if length == 1 { 0 } else { stride });
        }
        self.none().int(offset)
    }

    /// Adds an argument that was left out.
    #[inline]
    pub fn none(&mut self) -> &mut Self {
        self.push(Tag::None, &[])
    }

    /// Adds a flag, or a mode such as whether gradients are recorded.
    #[inline]
    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.push(Tag::Bool, &[value.into()])
    }

    /// Adds an integer.
    #[inline]
    pub fn int(&mut self, value: i64) -> &mut Self {
        self.push(Tag::Int, &value.to_le_bytes())
    }

    /// Adds a floating-point number, by its bits.
    #[inline]
    pub fn float(&mut self, value: f64) -> &mut Self {
        self.push(Tag::Float, &value.to_le_bytes())
    }

    /// Adds a string, or any other run of bytes.
    #[inline]
    pub fn text(&mut self, value: &[u8]) -> &mut Self {
        self.push(Tag::Text, &(value.len() as u64).to_le_bytes());
        for part in value.chunks(BUFFER_BYTES / 2) {
            self.push(Tag::Text, part);
        }
        self
    }

    /// Announces that the next `length` arguments form a list.
    #[inline]
    pub fn list(&mut self, length: usize) -> &mut Self {
        self.push(Tag::List, &(length as u64).to_le_bytes())
    }

    /// The identity of the computation described so far.
    pub fn finish(&self) -> Identity {
        Identity(XxHash3_128::oneshot(&self.bytes[..self.length]))
    }

    #[inline(always)]
    fn push(&mut self, tag: Tag, bytes: &[u8]) -> &mut Self {
        if self.length + bytes.len() >= BUFFER_BYTES {
            self.make_room();
        }
        let room = &mut self.bytes[self.length..][..=bytes.len()];
        room[0] = tag as u8;
        room[1..].copy_from_slice(bytes);
        self.length += room.len();
        self
    }

    #[inline(never)]
    fn make_room(&mut self) {
        let earlier = self.finish();
        self.length = 0;
        self.push(Tag::Earlier, &earlier.0.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn arguments_that_compare_equal_elsewhere_differ() {
        let op = || IdentityHasher::new("op");
        let identities = [
            op().finish(),
            op().none().finish(),
            op().int(1).finish(),
            op().float(1.0).finish(),
            op().bool(true).finish(),
            op().float(0.0).finish(),
            op().float(-0.0).finish(),
            op().int(-1).finish(),
            op().int(-2).finish(),
            op().text(b"ab").text(b"c").finish(),
            op().text(b"a").text(b"bc").finish(),
            op().list(1).int(1).list(0).finish(),
            op().list(0).list(1).int(1).finish(),
        ];
        assert_eq!(identities.iter().collect::<HashSet<_>>().len(), identities.len());
    }

    #[test]
    fn a_view_counts_by_the_elements_that_it_addresses() {
        let view =
            |offset, axes: [(i64, i64); 2]| IdentityHasher::new("op").view(offset, axes).finish();
        assert_eq!(view(0, [(1, 4), (4, 1)]), view(0, [(1, 99), (4, 1)]));
        assert_ne!(view(0, [(4, 4), (4, 1)]), view(0, [(4, 1), (4, 4)]));
        assert_ne!(view(0, [(4, 4), (4, 1)]), view(16, [(4, 4), (4, 1)]));
    }

    #[test]
    fn every_argument_of_a_long_call_counts() {
        let call = |changed| {
            let mut hasher = IdentityHasher::new("op");
            let text: Vec<_> = (0..500).map(|at| u8::from(at == changed)).collect();
            (500..600).for_each(|at| _ = hasher.int((at == changed).into()));
            hasher.text(&text).finish()
        };
        assert_eq!((0..=600).map(call).collect::<HashSet<_>>().len(), 601);
    }

    #[test]
    fn fresh_values_and_outputs_are_distinct() {
        let (a, b) = (Identity::fresh(), Identity::fresh());
        assert_ne!(a, b);
        assert_ne!(a.output(0), a.output(1));
        assert_ne!(a.output(1), b.output(1));
        assert_eq!(a.output(1), a.output(1));
    }
}
