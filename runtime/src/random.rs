//! Seeded random numbers.

use std::f32::consts::TAU;

use crate::call::{Call, Made};
use crate::{Result, Tensor};

/// A source of random numbers (SplitMix64). One seed gives one sequence, in every release.
#[derive(Clone, Debug)]
pub struct Generator {
    state: u64,
}

impl Generator {
    /// The generator for `seed`.
    pub fn new(seed: u64) -> Self {
        Self { state: seed }
    }

    /// A whole number from 0 up to `limit`, which is left out.
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.bits()) * limit as u128) >> 64) as usize
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// A tensor drawn from the normal distribution with mean zero.
    #[track_caller]
    pub fn normal(&mut self, shape: &[usize], deviation: f32) -> Result<Tensor> {
        Call::new("normal", &[]).impure().run_constant(|| {
            Made::dense(shape, |values, _| {
                values.fill_with(|| {
                    let radius = (-2.0 * (1.0 - self.fraction()).ln()).sqrt();
                    deviation * radius * (TAU * self.fraction()).cos()
                });
            })
        })
    }

    fn fraction(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    fn bits(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}
