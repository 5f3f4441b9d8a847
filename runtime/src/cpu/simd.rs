//! Vectors of whatever width the processor has, chosen at run time.
//!
//! Code gets the processor's instructions only if it is inlined into [`vectorized!`], which is why
//! everything that handles a [`Vector`] is `#[inline(always)]`.

use std::ops;

pub(super) use pulp::Simd;

/// Runs `$body` with `$simd` as the best instruction set that the processor has.
macro_rules! vectorized {
    (|$simd:ident| $body:expr) => {{
        match $crate::cpu::simd::best() {
            Some(best) => $crate::cpu::simd::enter(
                best,
                #[inline(always)]
                |$simd| $body,
            ),
            None => $crate::cpu::simd::enter(
                pulp::Scalar::new(),
                #[inline(always)]
                |$simd| $body,
            ),
        }
    }};
}
pub(super) use vectorized;

/// Not `pulp::Arch`, which gains variants whenever another crate of the build turns on a feature.
#[inline(always)]
pub(super) fn best() -> Option<impl Simd> {
    #[cfg(target_arch = "x86_64")]
    return pulp::x86::V3::try_new();
    #[cfg(target_arch = "aarch64")]
    return pulp::aarch64::Neon::try_new();
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    None::<pulp::Scalar>
}

#[inline(always)]
pub(super) fn enter<S: Simd, T>(simd: S, body: impl FnOnce(S) -> T) -> T {
    simd.vectorize(
        #[inline(always)]
        move || body(simd),
    )
}

/// Runs `$body` with `$at` as each vector's worth of `$length` elements, of which the last may be
/// short.
macro_rules! each_vector {
    ($simd:expr, $length:expr, |$at:ident| $body:expr) => {{
        let (simd, length, mut start) = ($simd, $length, 0);
        let lanes = $crate::cpu::simd::lanes(simd);
        while start + lanes <= length {
            let $at = $crate::cpu::simd::Lanes { simd, start, short: None };
            $body;
            start += lanes;
        }
        if start < length {
            let $at = $crate::cpu::simd::Lanes { simd, start, short: Some(length - start) };
            $body;
        }
    }};
}
pub(super) use each_vector;

#[inline(always)]
pub(super) fn lanes<S: Simd>(_: S) -> usize {
    S::F32_LANES
}

/// Prefetches `count` values from `start` on, whether or not they exist.
#[inline(always)]
pub(super) fn prefetch(values: &[f32], start: usize, count: usize) {
    for line in 0..count.div_ceil(16) {
        let _address = values.as_ptr().wrapping_add(start + line * 16);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every such processor has SSE, and a prefetch of any address is harmless.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Vector<S: Simd> {
    pub simd: S,
    pub lanes: S::f32s,
}

#[derive(Clone, Copy)]
pub(super) struct Mask<S: Simd>(S, S::m32s);

#[inline(always)]
pub(super) fn splat<S: Simd>(simd: S, value: f32) -> Vector<S> {
    Vector { simd, lanes: simd.splat_f32s(value) }
}

/// A vector, or a number that stands for one.
pub(super) trait Splat<S: Simd>: Copy {
    fn lanes(self, simd: S) -> S::f32s;
}

impl<S: Simd> Splat<S> for f32 {
    #[inline(always)]
    fn lanes(self, simd: S) -> S::f32s {
        simd.splat_f32s(self)
    }
}

impl<S: Simd> Splat<S> for Vector<S> {
    #[inline(always)]
    fn lanes(self, _: S) -> S::f32s {
        self.lanes
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident => $instruction:ident,)*) => {$(
        impl<S: Simd, T: Splat<S>> ops::$trait<T> for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.with(self.simd.$instruction(self.lanes, other.lanes(self.simd)))
            }
        }
    )*};
}

operators! {
    Add::add => add_f32s,
    Sub::sub => sub_f32s,
    Mul::mul => mul_f32s,
    Div::div => div_f32s,
}

macro_rules! comparisons {
    ($($name:ident => $instruction:ident,)*) => {$(
        #[inline(always)]
        pub fn $name(self, other: impl Splat<S>) -> Mask<S> {
            Mask(self.simd, self.simd.$instruction(self.lanes, other.lanes(self.simd)))
        }
    )*};
}

impl<S: Simd> Vector<S> {
    /// Whether `max` and `min` give their second operand when either is NaN.
    const HAS_ORDERED_EXTREMES: bool = cfg!(target_arch = "x86_64") && S::F32_LANES > 1;

    comparisons! {
        equal => equal_f32s,
        less => less_than_f32s,
        greater => greater_than_f32s,
        greater_equal => greater_than_or_equal_f32s,
    }

    #[inline(always)]
    pub fn with(self, lanes: S::f32s) -> Self {
        Self { simd: self.simd, lanes }
    }

    /// `self * factor + term`, rounded once where the processor can.
    #[inline(always)]
    pub fn mul_add(self, factor: impl Splat<S>, term: impl Splat<S>) -> Self {
        let simd = self.simd;
        self.with(simd.mul_add_e_f32s(self.lanes, factor.lanes(simd), term.lanes(simd)))
    }

    /// The maximum of `self` and `low`. A NaN in `self` is kept, and one in `low` is ignored.
    #[inline(always)]
    pub fn at_least(self, low: impl Splat<S>) -> Self {
        if Self::HAS_ORDERED_EXTREMES {
            return self.with(self.simd.max_f32s(low.lanes(self.simd), self.lanes));
        }
        self.less(low).select(low, self)
    }

    #[inline(always)]
    pub fn at_most(self, high: impl Splat<S>) -> Self {
        if Self::HAS_ORDERED_EXTREMES {
            return self.with(self.simd.min_f32s(high.lanes(self.simd), self.lanes));
        }
        self.greater(high).select(high, self)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.with(self.simd.abs_f32s(self.lanes))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        self.with(self.simd.sqrt_f32s(self.lanes))
    }

    #[inline(always)]
    pub fn recip(self) -> Self {
        splat(self.simd, 1.0) / self
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.simd.reduce_sum_f32s(self.lanes)
    }

    #[inline(always)]
    pub fn max_lane(self) -> f32 {
        self.simd.reduce_max_f32s(self.lanes)
    }

    #[inline(always)]
    pub fn to_bits(self) -> S::u32s {
        self.simd.transmute_u32s_f32s(self.lanes)
    }

    #[inline(always)]
    pub fn with_bits(self, bits: S::u32s) -> Self {
        self.with(self.simd.transmute_f32s_u32s(bits))
    }
}

impl<S: Simd> Mask<S> {
    /// The lanes as bits that the compiler cannot see through. It would turn a swap by selections
    /// into a masked store, which is very slow on AMD.
    #[inline(always)]
    pub fn swapper(self) -> Swapper<S> {
        Swapper(std::hint::black_box(self.select(f32::from_bits(u32::MAX), 0.0)))
    }

    #[inline(always)]
    pub fn select(self, chosen: impl Splat<S>, otherwise: impl Splat<S>) -> Vector<S> {
        let Self(simd, mask) = self;
        Vector { simd, lanes: simd.select_f32s(mask, chosen.lanes(simd), otherwise.lanes(simd)) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Swapper<S: Simd>(Vector<S>);

impl<S: Simd> Swapper<S> {
    #[inline(always)]
    pub fn swap(self, first: Vector<S>, second: Vector<S>) -> (Vector<S>, Vector<S>) {
        let (simd, a, b) = (first.simd, first.to_bits(), second.to_bits());
        let difference = simd.and_u32s(simd.xor_u32s(a, b), self.0.to_bits());
        (
            first.with_bits(simd.xor_u32s(a, difference)),
            first.with_bits(simd.xor_u32s(b, difference)),
        )
    }
}

/// Where a kernel's argument comes from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Slice(&'a [f32]),
    Constant(f32),
    /// The memory that the kernel writes to.
    Target,
}

/// One vector's place in slices of one length.
#[derive(Clone, Copy)]
pub(super) struct Lanes<S: Simd> {
    pub simd: S,
    pub start: usize,
    /// How many elements are left, if they do not fill a vector.
    pub short: Option<usize>,
}

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    pub fn whole(simd: S, start: usize) -> Self {
        Self { simd, start, short: None }
    }

    /// Lanes past the end are zeros.
    #[inline(always)]
    pub fn load(self, values: &[f32]) -> Vector<S> {
        let Self { simd, start, short } = self;
        let lanes = match short {
            None => S::as_simd_f32s(&values[start..start + S::F32_LANES]).0[0],
            Some(count) => simd.partial_load_f32s(&values[start..start + count]),
        };
        Vector { simd, lanes }
    }

    #[inline(always)]
    pub fn read(self, source: Source<'_>, target: &[f32]) -> Vector<S> {
        match source {
            Source::Slice(values) => self.load(values),
            Source::Constant(value) => splat(self.simd, value),
            Source::Target => self.load(target),
        }
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32], vector: Vector<S>) {
        let Self { simd, start, short } = self;
        match short {
            None => {
                S::as_mut_simd_f32s(&mut values[start..start + S::F32_LANES]).0[0] = vector.lanes;
            }
            Some(count) => simd.partial_store_f32s(&mut values[start..start + count], vector.lanes),
        }
    }

    /// `vector`, with `padding` in the lanes past the end.
    #[inline(always)]
    pub fn padded(self, vector: Vector<S>, padding: f32) -> Vector<S> {
        let Some(count) = self.short else { return vector };
        Mask(self.simd, self.simd.mask_between_m32s(0, count as u32).mask()).select(vector, padding)
    }
}
