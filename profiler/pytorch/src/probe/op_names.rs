//! What the names of torch's ops tell the debugger, and the timing of kernels.

use dltop_pytorch_core::TopLevelOp;
use dltop_record::{AtZero, OpTraits};

const COLLECTIVES: [&str; 5] =
    ["c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "symm_mem"];
/// The ops of those namespaces that stay within their process.
const LOCAL: [&str; 4] = ["wait_tensor", "check_for_nan", "_wrap_tensor_autograd", "memset32_"];

/// Whether an op exchanges tensors with other processes, and may write them after its end.
pub fn is_collective(name: &str) -> bool {
    name == "_dtensor::shard_dim_alltoall"
        || name
            .split_once("::")
            .is_some_and(|(space, op)| COLLECTIVES.contains(&space) && !LOCAL.contains(&op))
}

/// Whether an op's time on a stream goes to a collective. NCCL's has a stream of its own, so on the
/// op's stream it shows as the wait.
pub fn communicates(name: &str) -> bool {
    is_collective(name) || name.ends_with("::wait_tensor")
}

/// Whether an op's inputs may hold anything as it starts: a collective may still be writing them.
pub fn has_unsettled_inputs(name: &str) -> bool {
    communicates(name)
}

/// Whether an op's result at `index` may hold anything at all.
pub fn is_uninitialised(name: &str, index: usize) -> bool {
    // Torch's private ops return workspaces after their result, and do not always fill them.
    let has_workspaces = name.starts_with("aten::_")
        && !name.starts_with("aten::_foreach")
        && !name.ends_with("backward");
    name.starts_with("aten::resize") || has_workspaces && index > 0
}

/// Whether an op only points a tensor at other memory, as when a storage is loaded or shared.
pub fn replaces_storage(name: &str) -> bool {
    name == "aten::set_"
}

pub fn traits(op: &TopLevelOp) -> OpTraits {
    let name = op.name.text();
    OpTraits {
        is_collective: is_collective(name),
        is_scaler_call: op.stack.is_some_and(|stack| stack.file.name.ends_with("grad_scaler.py")),
        reads_gradients: name.starts_with("aten::_amp_"),
        at_zero: at_zero(name),
    }
}

fn at_zero(name: &str) -> AtZero {
    match name.trim_start_matches("aten::").trim_start_matches("_foreach_").trim_end_matches('_') {
        "div" | "divide" | "true_divide" | "floor_divide" | "addcdiv" | "remainder" | "fmod" => {
            AtZero::Divides
        }
        "reciprocal" | "rsqrt" | "pow" | "log" | "log2" | "log10" | "logit" => AtZero::HasPole,
        _ => AtZero::Finite,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functional_collectives_count_and_their_wait_does_not() {
        assert!(is_collective("c10d::allreduce_"));
        assert!(is_collective("_c10d_functional::all_reduce"));
        assert!(!is_collective("_c10d_functional::wait_tensor"));
        assert!(communicates("_c10d_functional::wait_tensor"));
        assert!(is_collective("symm_mem::one_shot_all_reduce"));
        assert!(is_collective("_dtensor::shard_dim_alltoall"));
        assert!(!communicates("c10d::check_for_nan"));
        assert!(!communicates("_c10d_functional::_wrap_tensor_autograd"));
        assert!(!communicates("aten::sum"));
    }

    #[test]
    fn in_place_and_foreach_forms_fail_at_zero_as_their_op_does() {
        for (name, expected) in [
            ("aten::div", AtZero::Divides),
            ("aten::_foreach_addcdiv_", AtZero::Divides),
            ("aten::log_", AtZero::HasPole),
            ("aten::log1p", AtZero::Finite),
            ("custom::div", AtZero::Finite),
        ] {
            assert_eq!(at_zero(name), expected, "{name}");
        }
    }
}
