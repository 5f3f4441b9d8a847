//! Generates and launches a kernel that does the same for each element of its operands.
//!
//! Shapes, strides and numbers are arguments, so one kernel serves every call with its body and its
//! types of elements.

use std::fmt::Write;

use smallvec::SmallVec;

use super::faults::Check;
use super::launch::{self, COMMON, Grid, MAX_ARGUMENT_BYTES};
use super::view::View;
use super::walk::Walk;
use crate::DType;
use crate::error::{BadInput, OpError};

const FORMULAS: &str = include_str!("kernels/formulas.cuh");

/// A body names its operands' elements `v0`, `v1` and so on, its numbers `n0`, its constants `c0`,
/// and its place in the walk `i`. With a `bad_input` to check for, it has `fault` and `check`.
#[derive(Default)]
pub(super) struct Map<'a> {
    pub name: &'static str,
    /// All are broadcast to the shape of the first, which is written.
    pub operands: &'a [&'a View<'a>],
    pub numbers: &'a [usize],
    pub constants: &'a [f32],
    pub bad_input: Option<BadInput>,
    /// Whether `i` counts in row-major order, and not in the first operand's memory order.
    pub by_rows: bool,
}

impl<'a> Map<'a> {
    pub fn new(name: &'static str, operands: &'a [&'a View<'a>]) -> Self {
        Self { name, operands, ..Self::default() }
    }

    /// Whether a launch can take this many operands and constants, and nothing else.
    pub fn can_launch(operands: usize, constants: usize) -> bool {
        Walk::bytes(operands) + operands * size_of::<u64>() + constants * size_of::<f32>()
            <= MAX_ARGUMENT_BYTES
    }

    pub fn run(&self, body: &'static str) -> Result<(), OpError> {
        self.generate(&[body.as_ptr().addr(), body.len()], || body.to_owned())
    }

    /// Runs a body that depends on `key` and on nothing else.
    pub fn generate(&self, key: &[usize], body: impl FnOnce() -> String) -> Result<(), OpError> {
        let broadcast = |operand: &&View<'a>| operand.broadcast(self.operands[0].shape());
        let operands = self.operands.iter().map(broadcast).collect::<Result<Vec<_>, _>>()?;
        let layouts = operands.iter().map(|operand| &operand.layout);
        let walk = if self.by_rows { Walk::by_rows(layouts) } else { Walk::new(layouts) }?;
        let check = self.bad_input.map(Check::new).transpose()?;

        let counts = [operands.len(), self.numbers.len(), self.constants.len(), check.iter().len()];
        let mut signature = SmallVec::<[usize; 32]>::from_slice(&counts);
        signature.extend([self.name.as_ptr().addr(), self.name.len()]);
        signature.extend(operands.iter().map(|operand| operand.dtype as usize));
        signature.extend_from_slice(key);
        launch::launch(
            self.name,
            &signature,
            || self.source(&body()),
            Grid::elements(walk.elements),
            &[&walk, &&operands[..], &self.numbers, &check.as_slice(), &self.constants],
        )
    }

    fn source(&self, body: &str) -> String {
        let (name, count) = (self.name, self.operands.len());
        let mut parameters = format!("Walk<{count}> walk");
        let mut elements = String::new();
        for (at, operand) in self.operands.iter().enumerate() {
            let element = match operand.dtype {
                DType::F32 => "float",
                DType::I64 => "i64",
                DType::Bool => "u8",
            };
            let _ = write!(parameters, ", {element}* p{at}");
            let _ = writeln!(elements, "{element}& v{at} = p{at}[at[{at}]];");
        }
        parameters.extend((0..self.numbers.len()).map(|at| format!(", i64 n{at}")));
        parameters.extend(self.bad_input.map(|_| ", Fault* fault, i64 check"));
        parameters.extend((0..self.constants.len()).map(|at| format!(", float c{at}")));
        format!(
            "{COMMON}{FORMULAS}\nKERNEL dltop_{name}({parameters}) {{\n\
             EACH_ELEMENT(i, walk.elements) {{\ni64 at[{count}];\nlocate(walk, i, at);\n\
             {elements}{body}\n}}\n}}\n"
        )
    }
}
