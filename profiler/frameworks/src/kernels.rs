//! What a GPU kernel does, by its name.

use dltop_trace::KernelKind;

/// Stands for the op of a kernel that compiled code has launched.
pub const REGION: &str = "(compiled region)";
/// The same for a CUDA graph's.
pub const REPLAY: &str = "(graph replay)";
/// The same for any other that no op has launched.
pub const OUTSIDE_OPS: &str = "(outside ops)";

/// The libraries of collectives and of expert parallelism, and the names of collectives.
const COMMUNICATING: [&str; 17] = [
    "nccl",
    "rccl",
    "msccl",
    "nvshmem",
    "deep_ep::",
    "dpsk::ep::",
    "mori::",
    "all_reduce",
    "allreduce",
    "all_gather",
    "allgather",
    "reduce_scatter",
    "reducescatter",
    "all_to_all",
    "alltoall",
    "cross_device_reduce",
    "userbuffers",
];

/// Tells communication from compute.
pub fn kind(name: &str) -> KernelKind {
    // A template's arguments and a function's parameters may name anything.
    let name = name.replace("(anonymous namespace)", "").to_ascii_lowercase();
    let name = name.split(['<', '(']).next().unwrap_or_default();
    // Inductor names a kernel after the ops around those that it has fused.
    let communicates =
        !name.starts_with("triton_") && COMMUNICATING.iter().any(|sign| name.contains(sign));
    if communicates { KernelKind::Communication } else { KernelKind::Compute }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kernel_s_own_name_makes_it_communication() {
        for (name, communicates) in [
            ("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)", true),
            ("void dpsk::ep::internode::dispatch<false, 8>()", true),
            ("void deep_ep::internode::combine<false, 8>()", true),
            ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>()", true),
            ("triton_poi_fused_all_gather_into_tensor_silu_0", false),
            ("void scale<ncclFloat>(float*)", false),
            ("pack(vllm::AllReduceArguments)", false),
            ("void at::native::reduce_kernel<512, 1>()", false),
        ] {
            assert_eq!(kind(name) == KernelKind::Communication, communicates, "{name}");
        }
    }
}
