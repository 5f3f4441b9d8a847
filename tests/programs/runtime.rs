//! Programs on the runtime, which tests watch by starting their own binary again.
//!
//! The marks on lines are those of `nans.py` and `debuggee.py`.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dltop_runtime::{AdamW, DType, Generator, Linear, Optimizer, Result, Tensor};

pub const SOURCE: &str = include_str!("runtime.rs");

type Forward = fn(&Tensor, u64) -> Result<Tensor>;

pub const NANS: [Forward; 8] = [
    |y, step| {
        let y = (y.abs()? + if step < 2 { 1.0 } else { -1.0 })?;
        y.log() // origin: `log` makes a NaN, in step 2
    },
    |y, step| {
        let kept = y.full_like(if step == 1 { 0.0 } else { 1.0 })?;
        y.mul(&kept)?.sum()?.div(kept.sum()?) // origin: `div` makes a NaN, in step 1
    },
    |y, step| {
        let hidden = y.greater(if step == 3 { -1e9 } else { 1.0 })?;
        let scores = y.masked_fill(&hidden, f32::NEG_INFINITY)?; // from: masked_fill
        scores.softmax() // origin: `softmax` makes a NaN, in step 3
    },
    |y, step| {
        let weights = y.mul(if step == 1 { 1000.0 } else { 1.0 })?.exp()?; // from: exp
        let scaled = weights.mul(0.5)?;
        scaled.sub(&weights) // origin: `sub` makes a NaN, in step 1
    },
    |y, step| {
        let apart = y.sub(y.detach().mul(if step == 2 { 1.0 } else { 0.0 })?)?;
        let squares = apart.square()?; // origin: backward pass of `square` makes a NaN, in step 2
        squares.sqrt() // from: div
    },
    |y, step| {
        let values = [if step == 2 { f32::NAN } else { 1.0 }];
        let data = Tensor::from_slice(&values, &[1])?; // origin: came in with the data, in step 2
        y.mul(data)
    },
    |y, _| {
        let mut copy = y.detach().abs()?;
        copy.add_assign(f32::INFINITY)?; // from: add_assign
        copy.mul_assign(0.0)?; // origin: `mul_assign` makes a NaN, in step 0
        Ok(y.clone())
    },
    |y, _| {
        let guarded = y.greater(0.0)?.choose_between(y.detach().log()?, 0.0)?;
        y.masked_fill(&y.greater(1.0)?, f32::NEG_INFINITY)?.softmax()?.mul(guarded)
    },
];

/// Large enough for fusion. Gives the bits of the weights.
fn train(steps: u64, forward: Forward) -> Result<Vec<u32>> {
    let mut generator = Generator::new(1);
    let (mut model, mut optimizer) = (Linear::new(16, 64, &mut generator)?, AdamW::new(0.01));
    for step in 0..steps {
        let x = generator.normal(&[32, 16], 1.0)?;
        let y = tracing::info_span!("model").in_scope(|| model.forward(&x))?;
        let loss = forward(&y, step)?.mean()?; // calls the model
        optimizer.step(model.parameters(), &loss.backward()?)?;
    }
    Ok(model.parameters()[0].to_vec::<f32>()?.into_iter().map(f32::to_bits).collect())
}

fn eventful(y: &Tensor, step: u64) -> Result<Tensor> {
    match step {
        5 => drop(Tensor::zeros(&[1 << 20])?), // large
        6 => drop(y.cos()?.add(y.cos()?)?),    // twice
        7 => {
            y.masked_fill(&y.greater(0.0)?, f32::NEG_INFINITY)?;
            y.mul(1000.0)?.exp()?; // overflows
        }
        8 => drop(y.sqrt()?), // undefined
        _ => {}
    }
    y.tanh()?.mul(y.sigmoid()?)?.add(y.gelu()?)?.square()
}

fn debuggee() -> Result<()> {
    let paused = train(12, eventful)?;
    let numbers = Tensor::arange(24)?.reshape(&[2, 3, 4])?;
    let floats = numbers.to_dtype(DType::F32)?;
    let view = floats.narrow(2, 1, 2)?.transpose(1, 2)?;
    for tensor in [view, floats.narrow(1, 0, 0)?, numbers.greater(20_i64)?, numbers] {
        tensor.unsqueeze(0)?; // specimen
    }
    let (mut file, done) = (File::create("ticks").unwrap(), AtomicBool::new(false));
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while !done.load(Relaxed) && Tensor::ones(&[1]).is_ok() {
                file.write_all(b".").unwrap();
            }
        });
        let stop = Tensor::ones(&[2]); // last stop
        done.store(true, Relaxed);
        stop
    })?;
    println!(
        "same bits: {}\nunder way",
        if train(12, eventful)? == paused { "True" } else { "no" }
    );
    while !Path::new("now").exists() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Tensor::zeros(&[2])?.sign()?; // once
    println!("the end");
    Ok(())
}

fn wasteful() -> Result<()> {
    let mut generator = Generator::new(1);
    let (judge, unread) =
        (Linear::new(64, 64, &mut generator)?, generator.normal(&[512, 64], 1.0)?);
    let (mut model, mut optimizer) = (Linear::new(16, 8, &mut generator)?, AdamW::new(0.01));
    for step in 0..6 {
        let x = unread.mul(step as f32 + 2.0)?;
        let score = judge.forward(&x)?.softmax()?.softmax()?.softmax()?.softmax()?; // waste: unused-graph
        score.to_vec::<f32>()?;
        let y = model.forward(&generator.normal(&[12, 16], 1.0)?)?;
        let mut loss = y.mean()?;
        for row in 0..12 {
            loss = loss.add(y.select(0, row)?.softmax()?.square()?.sum()?)?; // waste: unbatched-loop
        }
        optimizer.step(model.parameters(), &loss.backward()?)?;
    }
    Ok(())
}

/// The command line that runs `debuggee`, `wasteful`, or one of [`NANS`] by its position.
pub fn command(case: &str) -> String {
    let tests = std::env::current_exe().unwrap();
    format!("env CASE={case} {} --exact runtime::program --ignored --nocapture", tests.display())
}

#[test]
#[ignore = "it is the program that other tests watch"]
fn program() -> Result<()> {
    let Ok(case) = std::env::var("CASE") else { return Ok(()) };
    dltop_layer::init();
    if case == "wasteful" {
        return wasteful();
    }
    case.parse().map_or_else(|_| debuggee(), |case: usize| train(4, NANS[case]).map(drop))
}
