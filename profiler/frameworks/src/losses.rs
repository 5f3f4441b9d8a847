//! The ops that losses are made of.

/// Whether an op takes the mean of a distance between its two inputs, element by element.
pub fn is_distance(op: &str) -> bool {
    matches!(op, "mse_loss" | "l1_loss" | "smooth_l1_loss" | "huber_loss")
}

/// Whether an op turns a difference into a distance.
pub fn is_magnitude(op: &str) -> bool {
    matches!(op, "square" | "pow" | "abs")
}

/// Whether an op adds, subtracts or scales.
pub fn is_linear(op: &str) -> bool {
    matches!(op, "add" | "sub" | "rsub" | "neg" | "mul" | "div")
}

/// Whether an op adds all its elements up, if its result is one number.
pub fn is_total(op: &str) -> bool {
    matches!(op, "mean" | "sum")
}

/// What a loss expects, if it is wrong to give it the result of `before`.
pub fn expected_in_place_of(loss: &str, before: &str) -> Option<&'static str> {
    match (loss, before) {
        ("cross_entropy_loss" | "cross_entropy" | "log_softmax", "softmax")
        | ("binary_cross_entropy_with_logits", "sigmoid") => Some("logits"),
        ("nll_loss" | "nll_loss_nd", "softmax") => Some("log-probabilities"),
        _ => None,
    }
}
