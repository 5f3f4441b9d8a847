//! The kernel's `struct rt_sigframe` on x86-64.

use std::arch::x86_64::__cpuid_count;

use crate::ptrace::Registers;
use crate::tracee::SignalFrame;

/// A function may keep data this far below its stack pointer.
const RED_ZONE: u64 = 128;
/// The return address, `struct ucontext` and `siginfo_t`.
const FRAME_BYTES: u64 = 8 + 304 + 128;
/// `UC_FP_XSTATE | UC_SIGCONTEXT_SS | UC_STRICT_RESTORE_SS`.
const CONTEXT_FLAGS: u64 = 7;
/// The kernel ignores an invalid alternate stack, and so keeps the thread's own.
const INVALID_STACK_FLAGS: u64 = 3;

/// Where the `xsave` area has room for software, and where its header starts.
const SOFTWARE_BYTES: usize = 464;
const HEADER: usize = 512;
const MIN_STATE_BYTES: usize = 576;
/// Without these, in the software's bytes and after the area, only the SSE state is restored.
const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
/// AMX's tiles are part of a thread's state only once it has used them.
const TILE_DATA: u64 = 1 << 18;

/// A frame below the thread's stack. Its first word is the return address, `restorer`, and it is
/// aligned as after a `call`. `extended_state` is in the form that ptrace returns.
pub fn new(
    registers: &Registers,
    extended_state: &[u8],
    signal_mask: u64,
    restorer: u64,
) -> SignalFrame {
    let state = with_xsave_metadata(extended_state);
    let state_address = (registers.rsp - RED_ZONE - state.len() as u64) & !63;
    let address = ((state_address - FRAME_BYTES) & !15) - 8;
    let Registers { r8, r9, r10, r11, r12, r13, r14, r15, .. } = *registers;
    let Registers { rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, eflags, cs, ss, .. } = *registers;
    let words = [
        &[restorer, CONTEXT_FLAGS, 0][..],
        &[0, INVALID_STACK_FLAGS, 0],
        &[r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip],
        &[eflags, cs | ss << 48, 0, 0, 0, 0, state_address],
        &[0; 8],
        &[signal_mask],
    ];
    let mut bytes: Vec<u8> = words.concat().into_iter().flat_map(u64::to_ne_bytes).collect();
    bytes.resize((state_address - address) as usize, 0);
    bytes.extend(state);
    SignalFrame { address, bytes }
}

/// Adds the fields that tell the kernel the size of the state.
fn with_xsave_metadata(extended_state: &[u8]) -> Vec<u8> {
    let word =
        |at: usize| extended_state[at..].first_chunk().map_or(0, |it| u64::from_ne_bytes(*it));
    // Ptrace puts the features that the machine has into the software's bytes.
    let features = word(SOFTWARE_BYTES) & (!TILE_DATA | word(HEADER));
    let end_of = |feature: u32| {
        let place = __cpuid_count(0xd, feature);
        (place.ebx + place.eax) as usize
    };
    let ends = (2..64).filter(|feature| features >> feature & 1 == 1).map(end_of);
    let size = ends.fold(MIN_STATE_BYTES, usize::max).min(extended_state.len());

    let mut state = [extended_state, &[0; 4]].concat();
    let size_fields = [size as u32 + 4, size as u32].map(u32::to_ne_bytes);
    let description =
        [&MAGIC[0].to_ne_bytes()[..], &size_fields[0], &features.to_ne_bytes(), &size_fields[1]];
    state[SOFTWARE_BYTES..HEADER].fill(0);
    state[SOFTWARE_BYTES..][..20].copy_from_slice(&description.concat());
    // Some kernels look for the second magic number at the size that they have for the thread.
    for end in [size, extended_state.len()] {
        state[end..][..4].copy_from_slice(&MAGIC[1].to_ne_bytes());
    }
    state
}
