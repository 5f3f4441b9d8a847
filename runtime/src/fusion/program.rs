//! A pass, as a back end is given it.

use smallvec::SmallVec;

use super::Argument;
use crate::Tensor;
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::Buffer;

/// A function of one element of each of its arguments `x`, `y` and `z`.
///
/// A back end computes each in one way only, fused or not, and never contracts a product and a
/// sum. That is why fusion changes no bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Formula {
    Add,
    Sub,
    Mul,
    Div,
    Maximum,
    Minimum,
    Pow,
    /// 1 where `x >= y`, and 0 elsewhere.
    AtLeast,
    /// 1 where `x > y`, a half where they are equal, and 0 elsewhere.
    Above,
    /// `y` where `x` is not zero, and `z` elsewhere.
    Select,
    Abs,
    Sign,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Relu,
    Gelu,
    /// From the gradient `x` and the result `y`.
    TanhBackward,
    SigmoidBackward,
    ReluBackward,
    /// From the gradient `x` and the input `y`.
    GeluBackward,
}

impl Formula {
    /// Roughly how many additions take as long.
    pub fn cost(self) -> u8 {
        match self {
            Self::Pow | Self::Sin | Self::Cos => 100,
            Self::Gelu | Self::GeluBackward => 24,
            Self::Exp | Self::Log | Self::Tanh | Self::Sigmoid => 14,
            Self::Div | Self::Sqrt => 6,
            Self::Add | Self::Sub | Self::Mul => 1,
            _ => 2,
        }
    }

    pub fn is_commutative(self) -> bool {
        matches!(self, Self::Add | Self::Mul)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value {
    Input(u16),
    Constant(f32),
    /// The result of an earlier instruction.
    Result(u16),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction {
    pub formula: Formula,
    pub arguments: [Value; 3],
}

/// Memory that a pass reads. It holds values, or a mask that is read as zeros and ones.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    /// It is broadcast to the result's shape.
    Buffer(&'a Buffer, &'a Layout),
    /// What the result's own buffer holds when the pass starts.
    Output,
}

/// The last instruction gives the result.
pub(crate) struct Program<'a> {
    pub inputs: SmallVec<[Input<'a>; 8]>,
    pub instructions: &'a [Instruction],
}

impl Program<'_> {
    /// Calls `run` with the pass of one formula. With `in_place`, its first argument is the output.
    #[inline]
    pub fn of_one(
        formula: Formula,
        arguments: &[Argument<&Tensor>; 3],
        in_place: bool,
        run: impl FnOnce(&Program<'_>) -> Result<(), OpError>,
    ) -> Result<(), OpError> {
        let mut inputs = SmallVec::new();
        let mut values = [Value::Constant(0.0); 3];
        for (position, argument) in arguments.iter().enumerate() {
            values[position] = Value::Input(inputs.len() as u16);
            match argument {
                _ if in_place && position == 0 => inputs.push(Input::Output),
                Argument::Tensor(it) => {
                    inputs.push(Input::Buffer(it.storage.buffer()?, &it.layout));
                }
                Argument::Constant(value) => values[position] = Value::Constant(*value),
            }
        }
        run(&Program { inputs, instructions: &[Instruction { formula, arguments: values }] })
    }
}
