//! Fusion.

use std::thread;

use dltop_runtime::{Mechanism, Result, Tensor, statistics};

use crate::{growth, only, random};

const LENGTH: usize = 1024;

#[test]
fn a_chain_is_one_pass_into_one_buffer_or_into_its_own_input() -> Result<()> {
    let _turn = only(&[Mechanism::Fusion]);
    let (a, b) = (random(&[LENGTH]), random(&[LENGTH]));
    let chain = |a: Tensor| (a * &b + &b)?.tanh()?.scale(2.0);
    let read = |result: Result<Tensor>| result?.to_vec::<f32>();
    assert_eq!(
        growth!(allocations, fused_ops, passes_in_place; read(chain(a.clone()))?),
        [1, 3, 0]
    );
    let before = a.to_vec::<f32>()?;
    assert_eq!(before, random(&[LENGTH]).to_vec::<f32>()?, "a shared input is left alone");
    assert_eq!(growth!(allocations, fused_ops, passes_in_place; read(chain(a))?), [0, 3, 1]);
    Ok(())
}

#[test]
fn a_value_that_is_read_later_too_is_computed_at_most_twice() -> Result<()> {
    let _turn = only(&[Mechanism::Fusion]);
    let mut all = vec![Tensor::zeros(&[LENGTH])?];
    (0..100).try_for_each(|at| all[at].add(1.0).map(|next| all.push(next)))?;
    let [fused, passes] = growth!(fused_ops, allocations; for (at, value) in all.iter().enumerate().rev() {
        assert_eq!(value.to_vec::<f32>()?, [at as f32; LENGTH]);
    });
    assert_eq!(fused, 99);
    assert!(passes <= 100);
    Ok(())
}

#[test]
fn a_running_total_keeps_few_of_its_terms_alive() -> Result<()> {
    let _turn = only(&[Mechanism::Fusion]);
    let (mut total, before) = (Tensor::zeros(&[LENGTH])?, statistics().live_bytes);
    for _ in 0..100 {
        total = (total + Tensor::ones(&[LENGTH]))?;
        assert!(statistics().live_bytes - before <= 6 * 4 * LENGTH as u64);
    }
    assert_eq!(total.mean()?.item()?, 100.0);
    Ok(())
}

#[test]
fn a_million_chained_ops_need_neither_stack_nor_memory() {
    let _turn = only(&Mechanism::ALL);
    let work = || -> Result<()> {
        let start = Tensor::zeros(&[LENGTH])?.trainable()?;
        let before = statistics().live_bytes;
        for first in [start.detach(), start.clone()] {
            let end = (0..1_000_000).try_fold(first, |value, _| value + 1.0)?;
            assert!(statistics().live_bytes - before <= 2 * 4 * LENGTH as u64);
            assert_eq!(end.max()?.item()?, 1e6);
            if end.requires_grad() {
                assert_eq!(
                    end.sum()?.backward()?.get(&start).unwrap().to_vec::<f32>()?,
                    [1.0; LENGTH]
                );
            }
        }
        // Results that backward needs are each computed in a pass of their own, from the last.
        let saved = (0..5_000).try_fold(start.clone(), |value, _| value.tanh())?;
        assert_eq!(saved.mean()?.backward()?.get(&start).unwrap().sum()?.item()?, 1.0);
        Ok(())
    };
    thread::Builder::new().stack_size(1 << 20).spawn(work).unwrap().join().unwrap().unwrap();
}

#[test]
fn an_op_on_a_small_slice_does_not_keep_the_whole() -> Result<()> {
    let _turn = only(&[Mechanism::Fusion]);
    let row = || random(&[64, 1024]).select(0, 0)?.mul(2.0);
    assert_eq!(growth!(live_bytes; row()?), [4096]);
    Ok(())
}

#[test]
fn a_gradient_that_two_inputs_share_is_computed_once() -> Result<()> {
    let _turn = only(&[Mechanism::Fusion]);
    let (keys, query) = (random(&[2, LENGTH]).trainable()?, random(&[LENGTH]).trainable()?);
    let energies = (&keys + &query)?.tanh()?.sum()?;
    // The newer use of `keys` gives it a gradient first, to which the shared one is added.
    let loss = (energies + keys.sum()?)?;
    // Fused into that addition, it would be computed again for `query`.
    assert_eq!(growth!(fused_ops; loss.backward()?), [0]);
    Ok(())
}
