//! Seeded random numbers.

use std::f32::consts::TAU;

use dltop_trace::OpFlags;

use crate::call::{Call, KernelOutput};
use crate::memory::Stored;
use crate::{Device, Error, Result, Tensor};

/// A source of random numbers (SplitMix64). One seed gives one sequence, in every release.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Generator {
    state: u64,
}

impl Generator {
    /// The generator for `seed`.
    pub fn new(seed: u64) -> Self {
        Self { state: seed }
    }

    /// A whole number from 0 up to, but not including, `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.bits()) * limit as u128) >> 64) as usize
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// A generator of its own, for a worker or a layer.
    pub fn fork(&mut self) -> Self {
        Self::new(self.bits())
    }

    /// A tensor drawn from the normal distribution with mean zero.
    #[track_caller]
    pub fn normal(&mut self, shape: &[usize], deviation: f32) -> Result<Tensor> {
        draw("normal", shape, || {
            let radius = (-2.0 * (1.0 - self.fraction()).ln()).sqrt();
            deviation * radius * (TAU * self.fraction()).cos()
        })
    }

    /// A tensor drawn evenly from between `low` and `high`.
    #[track_caller]
    pub fn uniform(&mut self, shape: &[usize], low: f32, high: f32) -> Result<Tensor> {
        draw("uniform", shape, || low + (high - low) * self.fraction())
    }

    /// A mask that holds at each place with `probability`.
    #[track_caller]
    pub fn bernoulli(&mut self, shape: &[usize], probability: f32) -> Result<Tensor> {
        draw("bernoulli", shape, || u8::from(self.fraction() < probability))
    }

    /// A tensor of indices from 0 up to, but not including, `limit`.
    #[track_caller]
    pub fn indices(&mut self, shape: &[usize], limit: usize) -> Result<Tensor> {
        if limit == 0 || i64::try_from(limit).is_err() {
            return Err(Error::new("indices", &[shape], format!("{limit} cannot be the limit")));
        }
        draw("indices", shape, || self.below(limit) as i64)
    }

    /// A number from 0 up to 1, which is left out.
    pub fn fraction(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    fn bits(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}

/// Numbers are drawn on the host, so that one seed gives the same ones on every device.
#[track_caller]
fn draw<T: Stored>(name: &'static str, shape: &[usize], next: impl FnMut() -> T) -> Result<Tensor> {
    Call::new(name, &[])
        .flags(OpFlags::IMPURE)
        .run_constant(|| KernelOutput::listed(Device::current(), shape, next))
}
