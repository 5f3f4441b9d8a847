//! The five mechanisms. They are process-wide, so the tests take turns.

mod cache;
mod events;
mod fusion;
mod loader;
mod plans;
mod pool;
mod programs;

use std::sync::{Mutex, MutexGuard, PoisonError};

use dltop_runtime::{Generator, Mechanism, Tensor, end_step};

/// Waits for its turn, and starts it with only these mechanisms on and nothing held.
fn only(mechanisms: &[Mechanism]) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    switch_to(&[]);
    (0..3).for_each(|_| end_step());
    switch_to(mechanisms);
    turn
}

fn switch_to(mechanisms: &[Mechanism]) {
    Mechanism::ALL.into_iter().for_each(|each| each.set(mechanisms.contains(&each)));
}

/// A tensor that equals no other.
fn random(shape: &[usize]) -> Tensor {
    Generator::new(shape.len() as u64).uniform(shape, -1.0, 1.0).unwrap()
}

/// How much each of some statistics grows while `$body` runs.
macro_rules! growth {
    ($($name:ident),+; $body:expr) => {{
        let before = dltop_runtime::statistics();
        let _kept = $body;
        let after = dltop_runtime::statistics();
        [$(after.$name as i64 - before.$name as i64),+]
    }};
}
use growth;
