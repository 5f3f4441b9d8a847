//! Random programs give the same results under every combination of mechanisms.
//!
//! Values have the same bits. So do gradients, except where their parts are summed in another
//! order: a node that the cache shares sums them before its formula runs, not after, and the nodes
//! of several threads are ordered by a race.

use std::thread;

use dltop_runtime::{
    Generator, Mechanism, Optimizer, Result, Sgd, Tensor, end_step, no_grad, statistics,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{only, switch_to};

/// Each tensor is a square that is large enough to be deferred, and no whole number of tiles.
const SIDE: usize = 35;
const REGISTERS: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Statement {
    /// The op, the register that it sets, and the two that it reads.
    Compute(u8, usize, [usize; 2]),
    /// The same, several times over from equal inputs, as a loop would.
    Repeat(u8, usize, [usize; 2]),
    /// The same on several threads at once.
    Race(u8, usize, [usize; 2]),
    Write(u8, usize, usize),
    Read(usize),
    Backward(usize),
    Update,
    EndStep,
}

fn statement() -> impl Strategy<Value = Statement> {
    let call = || (0..22_u8, 0..REGISTERS, [0..REGISTERS, 0..REGISTERS]);
    prop_oneof![
        12 => call().prop_map(|(op, to, from)| Statement::Compute(op, to, from)),
        4 => call().prop_map(|(op, to, from)| Statement::Repeat(op, to, from)),
        1 => call().prop_map(|(op, to, from)| Statement::Race(op, to, from)),
        3 => (0..4_u8, 0..REGISTERS, 0..REGISTERS).prop_map(|(op, to, from)| Statement::Write(op, to, from)),
        1 => (0..REGISTERS).prop_map(Statement::Read),
        2 => (0..REGISTERS).prop_map(Statement::Backward),
        1 => prop_oneof![Just(Statement::Update), Just(Statement::EndStep)],
    ]
}

struct Machine {
    registers: Vec<Tensor>,
    parameters: [Tensor; 2],
    generator: Generator,
    values: Vec<Vec<u32>>,
    gradients: Vec<Option<Vec<f32>>>,
}

impl Machine {
    fn run(program: &[Statement]) -> Result<Self> {
        let mut generator = Generator::new(0);
        let start = generator.uniform(&[SIDE, SIDE], -1.0, 1.0)?;
        // The parameters start equal, and must not be taken for each other.
        let parameters = [start.trainable()?, start.trainable()?];
        let others =
            [start, Tensor::ones(&[SIDE, SIDE])?, generator.uniform(&[SIDE, SIDE], -1.0, 1.0)?];
        let registers = parameters.iter().cloned().chain(others).collect();
        let mut machine =
            Self { registers, parameters, generator, values: Vec::new(), gradients: Vec::new() };
        let ending = (0..REGISTERS).flat_map(|it| [Statement::Backward(it), Statement::Read(it)]);
        program
            .iter()
            .copied()
            .chain(ending)
            .try_for_each(|statement| machine.execute(statement))?;
        Ok(machine)
    }

    fn compute(&self, op: u8, from: [usize; 2], generator: &mut Generator) -> Result<Tensor> {
        let [a, b] = from.map(|it| &self.registers[it]);
        match op {
            0 => a + b,
            1 => a - b,
            2 => a * b,
            3 => (1.0 - (a * b + a)?)?.tanh(),
            4 => (b - (a * 0.5)?)? - 0.25,
            5 => a.sigmoid()? / (b.square()? + 1.0),
            6 => a.maximum(b)?.gelu(),
            7 => a.greater(b)?.choose_between(a, b.neg()?),
            8 => a.matmul(b)?.scale(0.1)?.tanh(),
            9 => a.softmax_along(0)? + b.softmax(),
            10 => a - b.mean_along(1),
            11 => a.transpose(0, 1),
            12 => a.narrow(0, 3, 1)?.broadcast_to(&[SIDE, SIDE]),
            13 => Tensor::concat(&[a.slice(1, 1.., 2)?, b.slice(1, .., 2)?], 1),
            14 => a.flatten_from(0)?.relu()?.reshape(&[SIDE, SIDE]),
            15 => a.embedding(&b.argmax()?),
            16 => Ok(a.detach()),
            17 => no_grad(|| a * b),
            18 => a.dropout(0.5, generator),
            19 => Tensor::from_slice(&[from[0] as f32; SIDE], &[SIDE]) + b,
            20 => Ok(a.clone()),
            _ => Ok(self.parameters[from[0] % 2].clone()),
        }
    }

    fn execute(&mut self, statement: Statement) -> Result<()> {
        let mut generator = self.generator.fork();
        match statement {
            Statement::Compute(op, to, from) => {
                self.registers[to] = self.compute(op, from, &mut generator)?;
            }
            Statement::Repeat(op, to, [a, b]) => {
                let [w, x, y, z] = [[a, b], [a, b], [b, a], [a, b]]
                    .map(|from| self.compute(op, from, &mut generator));
                self.registers[to] = ((w? + x? - y? + z?)? * 0.5)?;
            }
            Statement::Race(op, to, from) => {
                let work = || {
                    self.compute(op, from, &mut generator.clone())
                        .inspect(|it| drop(it.to_vec::<f32>()))
                };
                let [x, y, z] = thread::scope(|scope| {
                    [(); 3].map(|()| scope.spawn(work)).map(|it| it.join().unwrap())
                });
                self.registers[to] = (x? - y? + z?)?;
            }
            Statement::Write(op, to, from) => {
                let (source, target) = (self.registers[from].detach(), &mut self.registers[to]);
                *target = target.detach();
                match op {
                    0 => target.add_assign(source),
                    1 => target.mul_assign(-0.5),
                    2 => target.assign_at(1, 2, &source.narrow(1, 0, 9)?),
                    _ => self.parameters[to % 2].assign(&source),
                }?;
            }
            Statement::Read(from) => {
                self.values
                    .push(self.registers[from].to_vec()?.into_iter().map(f32::to_bits).collect());
            }
            Statement::Backward(from) if self.registers[from].requires_grad() => {
                let gradients = self.registers[from].tanh()?.sum()?.backward()?;
                for parameter in &self.parameters {
                    self.gradients.push(gradients.get(parameter).map(Tensor::to_vec).transpose()?);
                }
            }
            Statement::Backward(_) => {}
            // Its gradient is exact, so that the values which follow keep their bits.
            Statement::Update => {
                let gradients = self.parameters[0].mul(&self.parameters[1])?.sum()?.backward()?;
                Sgd::new(0.25).step(&mut self.parameters, &gradients)?;
            }
            Statement::EndStep => end_step(),
        }
        Ok(())
    }
}

fn agree(found: &[f32], expected: &[f32], tolerance: f32) -> bool {
    let scale = expected.iter().fold(1.0, |most: f32, it| most.max(it.abs()));
    found
        .iter()
        .zip(expected)
        .all(|(a, b)| a.to_bits() == b.to_bits() || (a - b).abs() < tolerance * scale)
}

#[test]
fn every_combination_gives_the_results_of_none() {
    let _turn = only(&[]);
    let before = statistics();
    let config =
        Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() };
    let check = |program: Vec<Statement>| {
        switch_to(&[]);
        let expected = Machine::run(&program)?;
        // These programs load nothing, so the last mechanism, warm-up, only takes turns.
        for combination in 1..16_u32 {
            let bits = combination | (combination.count_ones() % 2) << 4;
            let on: Vec<_> =
                (0..5).filter(|bit| bits >> bit & 1 == 1).map(|bit| Mechanism::ALL[bit]).collect();
            switch_to(&on);
            let found = Machine::run(&program)?;
            prop_assert!(found.values == expected.values, "the values differ with {on:?}");
            let races = program.iter().any(|statement| matches!(statement, Statement::Race(..)));
            let tolerance = if races || on.contains(&Mechanism::Cache) { 1e-4 } else { 0.0 };
            for pair in found.gradients.iter().zip(&expected.gradients) {
                let agrees = match pair {
                    (Some(found), Some(expected)) => agree(found, expected, tolerance),
                    (found, expected) => found == expected,
                };
                prop_assert!(agrees, "the gradients differ with {on:?}");
            }
            prop_assert_eq!(found.gradients.len(), expected.gradients.len());
        }
        Ok(())
    };
    TestRunner::new(config).run(&prop::collection::vec(statement(), 1..60), check).unwrap();

    let after = statistics();
    assert!(after.cache_hits > before.cache_hits && after.passes_in_place > before.passes_in_place);
    assert!(after.pool_reuses > before.pool_reuses && after.plan_hits > before.plan_hits);
}
