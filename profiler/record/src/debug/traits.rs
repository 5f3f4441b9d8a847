//! What the debugger needs to know of an op, and only its framework can say.

/// What a source of events says of an op. The default suits most.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpTraits {
    /// It exchanges tensors with other processes, which a pause would hold up.
    pub is_collective: bool,
    /// A gradient scaler called it. From then on, gradients are expected to overflow at times.
    pub is_scaler_call: bool,
    /// Its inputs are gradients, though it runs outside the backward pass.
    pub reads_gradients: bool,
    /// What it makes of a zero.
    pub at_zero: AtZero,
}

/// What an op makes of a zero among its inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AtZero {
    /// A finite number.
    #[default]
    Finite,
    /// It divides by its last tensor, or by a scalar if it has only one tensor.
    Divides,
    /// A zero in its first tensor can give an infinity, as in a logarithm.
    HasPole,
}
