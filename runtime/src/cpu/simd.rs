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
    ($simd:expr, $length:expr, |$at:ident| $body:expr) => {{ $crate::cpu::simd::each_vector!($simd, 0, $length, |$at| $body) }};
    ($simd:expr, $start:expr, $end:expr, |$at:ident| $body:expr) => {{
        let (simd, mut start, end) = ($simd, $start, $end);
        let lanes = $crate::cpu::simd::lanes(simd);
        while start + lanes <= end {
            let $at = $crate::cpu::simd::Lanes::whole(simd, start);
            $body;
            start += lanes;
        }
        if start < end {
            let $at = $crate::cpu::simd::Lanes::<_> { simd, start, short: Some(end - start) };
            $body;
        }
    }};
}
pub(super) use each_vector;

/// As [`each_vector!`], but [`WIDE`] registers at a time while they can be filled.
macro_rules! each_wide_vector {
    ($simd:expr, $length:expr, |$at:ident| $body:expr) => {{
        use $crate::cpu::simd::{Lanes, WIDE};
        let (simd, length, mut start) = ($simd, $length, 0);
        let lanes = WIDE * $crate::cpu::simd::lanes(simd);
        while start + lanes <= length {
            let $at = Lanes::<_, WIDE> { simd, start, short: None };
            $body;
            start += lanes;
        }
        $crate::cpu::simd::each_vector!(simd, start, length, |$at| $body)
    }};
}
pub(super) use each_wide_vector;

/// A long formula is a chain of steps that wait for each other, and the processor does not look far
/// enough ahead to overlap many of them. So each step is done for this many registers in turn.
pub(super) const WIDE: usize = 4;

/// An array of `$body` for each of `N` registers. A closure might not be inlined.
macro_rules! registers {
    ($first:expr, |$index:ident| $body:expr) => {{
        let mut all = [$first; N];
        let mut $index = 0;
        while $index < N {
            all[$index] = $body;
            $index += 1;
        }
        all
    }};
}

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

/// The lanes of `N` registers.
#[derive(Clone, Copy)]
pub(super) struct Vector<S: Simd, const N: usize = 1> {
    pub simd: S,
    registers: [S::f32s; N],
}

#[derive(Clone, Copy)]
pub(super) struct Mask<S: Simd, const N: usize = 1>(S, [S::m32s; N]);

#[inline(always)]
pub(super) fn splat<S: Simd>(simd: S, value: f32) -> Vector<S> {
    Vector::splat(simd, value)
}

/// A vector, or a number that stands for one.
pub(super) trait Splat<S: Simd, const N: usize>: Copy {
    fn register(self, simd: S, index: usize) -> S::f32s;
}

impl<S: Simd, const N: usize> Splat<S, N> for f32 {
    #[inline(always)]
    fn register(self, simd: S, _: usize) -> S::f32s {
        simd.splat_f32s(self)
    }
}

impl<S: Simd, const N: usize> Splat<S, N> for Vector<S, N> {
    #[inline(always)]
    fn register(self, _: S, index: usize) -> S::f32s {
        self.registers[index]
    }
}

/// The vector of `$instruction` on each register of the operands.
macro_rules! apply {
    ($simd:expr, $instruction:ident($($operand:expr),+)) => {{
        let simd: S = $simd;
        let registers = registers!(simd.splat_f32s(0.0), |index| {
            simd.$instruction($(Splat::<S, N>::register($operand, simd, index)),+)
        });
        Vector { simd, registers }
    }};
}

macro_rules! operators {
    ($($trait:ident::$method:ident => $instruction:ident,)*) => {$(
        impl<S: Simd, const N: usize, T: Splat<S, N>> ops::$trait<T> for Vector<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                apply!(self.simd, $instruction(self, other))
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
        pub fn $name(self, other: impl Splat<S, N>) -> Mask<S, N> {
            let simd = self.simd;
            Mask(simd, registers!(bytemuck::Zeroable::zeroed(), |index| {
                simd.$instruction(self.registers[index], other.register(simd, index))
            }))
        }
    )*};
}

/// Each applies an instruction to the bits of each lane, and a constant.
macro_rules! on_bits {
    ($($name:ident => $instruction:ident,)*) => {$(
        #[inline(always)]
        pub fn $name(self, operand: u32) -> Self {
            let simd = self.simd;
            let registers = registers!(self.registers[0], |index| {
                let bits = simd.transmute_u32s_f32s(self.registers[index]);
                simd.transmute_f32s_u32s(simd.$instruction(bits, simd.splat_u32s(operand)))
            });
            Self { simd, registers }
        }
    )*};
}

impl<S: Simd, const N: usize> Vector<S, N> {
    /// Whether `max` and `min` give their second operand when either is NaN.
    const HAS_ORDERED_EXTREMES: bool = cfg!(target_arch = "x86_64") && S::F32_LANES > 1;

    comparisons! {
        equal => equal_f32s,
        less => less_than_f32s,
        greater => greater_than_f32s,
        greater_equal => greater_than_or_equal_f32s,
    }

    on_bits! {
        bits_plus => add_u32s,
        bits_and => and_u32s,
        bits_or => or_u32s,
        bits_left => wrapping_dyn_shl_u32s,
        bits_right => wrapping_dyn_shr_u32s,
    }

    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self { simd, registers: [simd.splat_f32s(value); N] }
    }

    /// `self * factor + term`, rounded once where the processor can.
    #[inline(always)]
    pub fn mul_add(self, factor: impl Splat<S, N>, term: impl Splat<S, N>) -> Self {
        apply!(self.simd, mul_add_e_f32s(self, factor, term))
    }

    /// The maximum of `self` and `low`. A NaN in `self` is kept, and one in `low` is ignored.
    #[inline(always)]
    pub fn at_least(self, low: impl Splat<S, N>) -> Self {
        if Self::HAS_ORDERED_EXTREMES {
            return apply!(self.simd, max_f32s(low, self));
        }
        self.less(low).select(low, self)
    }

    #[inline(always)]
    pub fn at_most(self, high: impl Splat<S, N>) -> Self {
        if Self::HAS_ORDERED_EXTREMES {
            return apply!(self.simd, min_f32s(high, self));
        }
        self.greater(high).select(high, self)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        apply!(self.simd, abs_f32s(self))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        apply!(self.simd, sqrt_f32s(self))
    }

    #[inline(always)]
    pub fn recip(self) -> Self {
        Self::splat(self.simd, 1.0) / self
    }

    /// Makes the compiler compute all its registers here. It would otherwise finish the whole
    /// formula for one register before it starts on the next.
    #[inline(always)]
    pub fn in_step(self) -> Self {
        #[cfg(target_arch = "x86_64")]
        if N > 1 && S::F32_LANES == 8 {
            let registers = registers!(self.registers[0], |index| {
                // SAFETY: a `Simd` with eight lanes exists only on a processor that has AVX.
                bytemuck::cast(unsafe { opaque(bytemuck::cast(self.registers[index])) })
            });
            return Self { registers, ..self };
        }
        self
    }

    /// A vector for each of its registers.
    #[inline(always)]
    pub fn parts(self) -> [Vector<S>; N] {
        let simd = self.simd;
        registers!(splat(simd, 0.0), |index| Vector { simd, registers: [self.registers[index]] })
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut register: std::arch::x86_64::__m256) -> std::arch::x86_64::__m256 {
    // SAFETY: it holds no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) register, options(nomem, nostack, preserves_flags));
    }
    register
}

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.simd.reduce_sum_f32s(self.registers[0])
    }

    #[inline(always)]
    pub fn max_lane(self) -> f32 {
        self.simd.reduce_max_f32s(self.registers[0])
    }

    #[inline(always)]
    fn to_bits(self) -> S::u32s {
        self.simd.transmute_u32s_f32s(self.registers[0])
    }

    #[inline(always)]
    fn with_bits(self, bits: S::u32s) -> Self {
        Self { simd: self.simd, registers: [self.simd.transmute_f32s_u32s(bits)] }
    }
}

impl<S: Simd> Mask<S> {
    /// The lanes as bits that the compiler cannot see through. It would turn a swap by selections
    /// into a masked store, which is very slow on AMD.
    #[inline(always)]
    pub fn swapper(self) -> Swapper<S> {
        Swapper(std::hint::black_box(self.select(f32::from_bits(u32::MAX), 0.0)))
    }
}

impl<S: Simd, const N: usize> Mask<S, N> {
    #[inline(always)]
    pub fn select(self, chosen: impl Splat<S, N>, otherwise: impl Splat<S, N>) -> Vector<S, N> {
        let Self(simd, masks) = self;
        let registers = registers!(simd.splat_f32s(0.0), |index| {
            simd.select_f32s(
                masks[index],
                chosen.register(simd, index),
                otherwise.register(simd, index),
            )
        });
        Vector { simd, registers }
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
pub(super) struct Lanes<S: Simd, const N: usize = 1> {
    pub simd: S,
    pub start: usize,
    /// How many elements are left, if they do not fill a register. `N` is then 1.
    pub short: Option<usize>,
}

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    pub fn whole(simd: S, start: usize) -> Self {
        Self { simd, start, short: None }
    }
}

impl<S: Simd, const N: usize> Lanes<S, N> {
    /// Lanes past the end are zeros.
    #[inline(always)]
    pub fn load(self, values: &[f32]) -> Vector<S, N> {
        let Self { simd, start, short } = self;
        let registers = match short {
            None => S::as_simd_f32s(&values[start..start + N * S::F32_LANES]).0.as_chunks().0[0],
            Some(count) => [simd.partial_load_f32s(&values[start..start + count]); N],
        };
        Vector { simd, registers }
    }

    #[inline(always)]
    pub fn read(self, source: Source<'_>, target: &[f32]) -> Vector<S, N> {
        match source {
            Source::Slice(values) => self.load(values),
            Source::Constant(value) => Vector::splat(self.simd, value),
            Source::Target => self.load(target),
        }
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32], vector: Vector<S, N>) {
        let (Self { simd, start, short }, registers) = (self, vector.registers);
        match short {
            None => {
                let places = S::as_mut_simd_f32s(&mut values[start..start + N * S::F32_LANES]).0;
                places.as_chunks_mut().0[0] = registers;
            }
            Some(count) => simd.partial_store_f32s(&mut values[start..start + count], registers[0]),
        }
    }

    /// `vector`, with `padding` in the lanes past the end.
    #[inline(always)]
    pub fn padded(self, vector: Vector<S, N>, padding: f32) -> Vector<S, N> {
        let Some(count) = self.short else { return vector };
        let mask = self.simd.mask_between_m32s(0, count as u32).mask();
        Mask(self.simd, [mask; N]).select(vector, padding)
    }
}
