//! Runs an elementwise op, or a fused pass of them, as one kernel.

use std::fmt::Write;

use smallvec::SmallVec;

use super::map::Map;
use super::view::View;
use crate::error::OpError;
use crate::fusion::{Argument, Formula, Input, Instruction, Program, Value};
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::{DType, Tensor};

/// Runs one formula. With `in_place`, its first argument is what `output` holds.
pub(crate) fn apply(
    formula: Formula,
    arguments: &[Argument<&Tensor>; 3],
    in_place: bool,
    output: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    Program::of_one(formula, arguments, in_place, |program| run(program, output, layout))
}

pub(crate) fn run(
    program: &Program<'_>,
    output: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    let output = View::new(output, layout)?;
    let inputs = program.inputs.iter().map(|input| match *input {
        Input::Buffer(buffer, layout) => View::new(buffer, layout),
        Input::Output => Ok(output.clone()),
    });
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    if Map::can_launch(1 + inputs.len(), constants(program.instructions).count()) {
        return fuse(program.instructions, &inputs, &output);
    }
    one_by_one(program.instructions, &inputs, &output)
}

fn fuse(
    instructions: &[Instruction],
    inputs: &[View<'_>],
    output: &View<'_>,
) -> Result<(), OpError> {
    let operands: SmallVec<[_; 8]> = [output].into_iter().chain(inputs).collect();
    let constants: SmallVec<[_; 8]> = constants(instructions).collect();
    let key: SmallVec<[_; 32]> = instructions.iter().map(form).collect();
    let map = Map { constants: &constants, ..Map::new("elementwise", &operands) };
    map.generate(&key, || body(instructions))
}

/// For a pass that reads more views than a launch can take. The bits are the same.
fn one_by_one(
    instructions: &[Instruction],
    inputs: &[View<'_>],
    output: &View<'_>,
) -> Result<(), OpError> {
    let mut results: Vec<Option<View<'_>>> = Vec::new();
    for (position, instruction) in instructions.iter().enumerate() {
        let (mut alone, mut operands) = (*instruction, Vec::new());
        for value in &mut alone.arguments {
            let operand = match *value {
                Value::Input(at) => Some(inputs[usize::from(at)].clone()),
                Value::Result(at) => results[usize::from(at)].clone(),
                Value::Constant(_) => continue,
            };
            *value = Value::Input(operands.len() as u16);
            operands.extend(operand);
        }
        let later = &instructions[position + 1..];
        let result = match later {
            [] => output.clone(),
            _ => View::workspace(DType::F32, output.layout.clone())?,
        };
        fuse(&[alone], &operands, &result)?;
        results.push(Some(result));
        for (result, at) in results.iter_mut().zip(0..) {
            result.take_if(|_| !later.iter().any(|it| it.arguments.contains(&Value::Result(at))));
        }
    }
    Ok(())
}

/// The arguments that an instruction's formula has.
fn used(instruction: &Instruction) -> &[Value] {
    &instruction.arguments[..cuda_function(instruction.formula).1]
}

fn constants(instructions: &[Instruction]) -> impl Iterator<Item = f32> {
    instructions.iter().flat_map(used).filter_map(|value| match value {
        Value::Constant(constant) => Some(*constant),
        _ => None,
    })
}

/// Encodes an instruction as one number, leaving out the values of its constants.
fn form(instruction: &Instruction) -> usize {
    let arguments = used(instruction).iter().fold(0, |form, value| {
        form << 18
            | match *value {
                Value::Constant(_) => 0,
                Value::Input(at) => 1 << 16 | usize::from(at),
                Value::Result(at) => 2 << 16 | usize::from(at),
            }
    });
    arguments << 8 | instruction.formula as usize
}

/// The result is stored last, so an input may be the output's own memory.
fn body(instructions: &[Instruction]) -> String {
    let (mut body, mut constants) = (String::new(), 0..);
    for (position, instruction) in instructions.iter().enumerate() {
        let arguments = used(instruction).iter().map(|value| match value {
            Value::Constant(_) => format!("c{}", constants.next().unwrap_or(0)),
            Value::Input(at) => format!("v{}", at + 1),
            Value::Result(at) => format!("r{at}"),
        });
        let function = cuda_function(instruction.formula).0;
        let arguments = arguments.collect::<Vec<_>>();
        let _ = writeln!(body, "const float r{position} = {function}({});", arguments.join(", "));
    }
    format!("{body}v0 = r{};", instructions.len() - 1)
}

/// A formula's function, which is CUDA's or in `kernels/formulas.cuh`, and its number of arguments.
fn cuda_function(formula: Formula) -> (&'static str, usize) {
    match formula {
        Formula::Add => ("plus", 2),
        Formula::Sub => ("minus", 2),
        Formula::Mul => ("times", 2),
        Formula::Div => ("over", 2),
        Formula::Maximum => ("maximum", 2),
        Formula::Minimum => ("minimum", 2),
        Formula::Pow => ("powf", 2),
        Formula::AtLeast => ("at_least", 2),
        Formula::Above => ("above", 2),
        Formula::Select => ("choose", 3),
        Formula::Abs => ("fabsf", 1),
        Formula::Sign => ("sign", 1),
        Formula::Sqrt => ("sqrtf", 1),
        Formula::Exp => ("expf", 1),
        Formula::Log => ("logf", 1),
        Formula::Sin => ("sinf", 1),
        Formula::Cos => ("cosf", 1),
        Formula::Tanh => ("tanhf", 1),
        Formula::Sigmoid => ("sigmoid", 1),
        Formula::Relu => ("relu", 1),
        Formula::Gelu => ("gelu", 1),
        Formula::TanhBackward => ("tanh_backward", 2),
        Formula::SigmoidBackward => ("sigmoid_backward", 2),
        Formula::ReluBackward => ("relu_backward", 2),
        Formula::GeluBackward => ("gelu_backward", 2),
    }
}
