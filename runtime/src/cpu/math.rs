//! Transcendental functions of vectors, within a few units in the last place.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::simd::{Simd, Vector};

/// Adding this rounds to a whole number, and leaves that in the low bits as a biased exponent.
const TO_EXPONENT: f32 = 12_582_912.0 + 127.0;

/// The logarithm of 2 in two parts, of which the first multiplies exactly.
const LN_2_PARTS: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];

/// Minimax fits: of `exp(r)` for `|r| <= ln(2) / 2`, and of `tanh(x) / x` in `x * x` up to 8.5.
const EXP: [f32; 6] = [1.0, 0.999_999_7, 0.499_991_5, 0.166_676_37, 0.041_897_982, 0.008_290_315];
const TANH_ABOVE: [f32; 5] = [1.0, 0.134_158_54, 0.003_537_072, 2.129_927_3e-5, 1.433_285_6e-8];
const TANH_BELOW: [f32; 5] = [1.0, 0.467_491_8, 0.026_034_467, 3.353_761_6e-4, 8.171_822_4e-7];

/// The normal distribution's tail over its density: Abramowitz and Stegun, 26.2.17.
const TAIL: [f32; 5] = [0.319_381_53, -0.356_563_78, 1.781_477_9, -1.821_255_9, 1.330_274_5];
const TAIL_SCALE: f32 = 0.231_641_9;
const PEAK_DENSITY: f32 = 0.398_942_3;

impl<S: Simd, const N: usize> Vector<S, N> {
    #[inline(always)]
    pub fn exp(self) -> Self {
        let (fraction, rounded) = self.at_least(-104.5).at_most(89.0).exp_parts();
        // Two factors, as the results at both ends lie outside the range of one exponent.
        let whole = rounded - TO_EXPONENT;
        let first = whole.mul_add(0.5, TO_EXPONENT);
        let second = rounded - (first - TO_EXPONENT);
        fraction * first.power_of_two() * second.power_of_two()
    }

    /// A faster `exp` for arguments that are not positive. Results below about 8e-39 become 0.
    #[inline(always)]
    pub fn exp_of_negative(self) -> Self {
        let (fraction, rounded) = self.at_least(-88.0).exp_parts();
        fraction * rounded.power_of_two()
    }

    #[inline(always)]
    pub fn log(self) -> Self {
        let is_tiny = self.less(f32::MIN_POSITIVE);
        let normal = is_tiny.select(self * 8_388_608.0, self);
        // Splits it into a power of two and a fraction between the roots of a half and of two.
        let root = FRAC_1_SQRT_2.to_bits();
        let moved = normal.bits_plus(1.0_f32.to_bits() - root);
        let fraction = moved.bits_and((1 << 23) - 1).bits_plus(root);
        let exponent = moved.bits_right(23).bits_or(8_388_608.0_f32.to_bits())
            - is_tiny.select(8_388_608.0 + 150.0, 8_388_608.0 + 127.0);
        let ratio = (fraction - 1.0) / (fraction + 1.0);
        let series = (ratio * ratio).polynomial([2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
        let result = exponent.mul_add(LN_2, ratio * series);
        let result = self.less(f32::INFINITY).select(result, self);
        self.equal(0.0).select(f32::NEG_INFINITY, self.less(0.0).select(f32::NAN, result))
    }

    #[inline(always)]
    pub fn tanh(self) -> Self {
        // Past its range the fit rises above 1, so the last line gives exactly that.
        let x = self.at_least(-9.5).at_most(9.5);
        let square = x * x;
        let result = x * square.polynomial(TANH_ABOVE) / square.polynomial(TANH_BELOW);
        result.at_least(-1.0).at_most(1.0)
    }

    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        let small = (self.abs() * -1.0).exp_of_negative();
        self.less(0.0).select(small, 1.0) / (small + 1.0)
    }

    /// The standard normal distribution's cumulative probability, and its density. The first is
    /// right to about 1e-7 absolutely, and so only to a few digits far out in the tail.
    #[inline(always)]
    pub fn normal_distribution(self) -> (Self, Self) {
        let density = (self * self * -0.5).exp_of_negative() * PEAK_DENSITY;
        let t = self.abs().mul_add(TAIL_SCALE, 1.0).recip();
        let tail = t.polynomial(TAIL) * t * density;
        (self.less(0.0).select(tail, Self::splat(self.simd, 1.0) - tail), density)
    }

    /// `coefficients` start with the constant one.
    #[inline(always)]
    fn polynomial<const TERMS: usize>(self, coefficients: [f32; TERMS]) -> Self {
        let mut sum = Self::splat(self.simd, coefficients[TERMS - 1]);
        for power in 1..TERMS {
            sum = sum.mul_add(self, coefficients[TERMS - 1 - power]).in_step();
        }
        sum
    }

    /// The exponential as a number near one, and an exponent for [`Self::power_of_two`].
    #[inline(always)]
    fn exp_parts(self) -> (Self, Self) {
        let rounded = self.mul_add(LOG2_E, TO_EXPONENT);
        let whole = rounded - TO_EXPONENT;
        let rest = whole.mul_add(-LN_2_PARTS[1], whole.mul_add(-LN_2_PARTS[0], self));
        (rest.polynomial(EXP), rounded)
    }

    #[inline(always)]
    fn power_of_two(self) -> Self {
        self.bits_left(23)
    }
}
