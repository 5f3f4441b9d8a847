// rdi: the `Tiles`. rsi: how many are left. r8, r9: the left factor's steps. r11: the right one's.
// r13: the step of the extra work. Each row's sums are two of ymm0 to ymm11.

.macro dltop_each_row action
    \action 0, ymm0, ymm1, rax
    \action 1, ymm2, ymm3, rax+r8
    \action 2, ymm4, ymm5, rax+2*r8
    \action 3, ymm6, ymm7, rdx
    \action 4, ymm8, ymm9, rdx+r8
    \action 5, ymm10, ymm11, rdx+2*r8
.endm

.macro dltop_multiply row, low, high, factor
.if \row < {rows}
    vbroadcastss ymm14, [\factor]
    vfmadd231ps \low, ymm14, ymm12
    vfmadd231ps \high, ymm14, ymm13
.endif
.endm

.macro dltop_add row, low, high, factor
.if \row < {rows}
    vaddps \low, \low, [rax]
    vaddps \high, \high, [rax + 32]
    add rax, rcx
.endif
.endm

.macro dltop_store row, low, high, factor
.if \row < {rows}
    vmovups [rax], \low
    vmovups [rax + 32], \high
    prefetcht0 [rax + 128]
    add rax, rcx
.endif
.endm

// rax, rdx: the left factor's rows 0 and 3. r10: the right one's line. r12: the extra work's place.
.macro dltop_level
    vmovups ymm12, [r10]
    vmovups ymm13, [r10 + 32]
.if {extra} == {prefetch}
    prefetcht1 [r12]
.elseif {extra} == {keep_left}
    // A store from a vector register would hold up the products.
.irp offset, 0, 8, 4*{rows}-8
    mov r14, [rax + \offset]
    mov [r12 + \offset], r14
.endr
.elseif {extra} == {keep_right}
    prefetcht1 [r10 + 64]
    vmovups [r12], ymm12
    vmovups [r12 + 32], ymm13
.endif
.if {extra}
    add r12, r13
.endif
    dltop_each_row dltop_multiply
    add rax, r9
    add rdx, r9
    add r10, r11
.endm

// Loads a grid's start, and moves that on to the next tile.
.macro dltop_advance register, grid
    mov \register, [rdi + \grid]
    mov rcx, [rdi + \grid + {outer}]
    add [rdi + \grid], rcx
.endm

2:  // A tile.
    mov rax, [rdi + {left}]
    lea rdx, [rax + 2 * r8]
    add rdx, r8
    dltop_advance r10, {right}
.if {extra}
    dltop_advance r12, {places}
.endif
.irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
    vxorps xmm\sum, xmm\sum, xmm\sum
.endr
    mov rcx, [rdi + {depth}]
    sub rcx, 4
    jb 4f
.p2align 5
3:  // Its levels, by fours.
.rept 4
    dltop_level
.endr
    sub rcx, 4
    jae 3b
4:  add rcx, 4
    jz 6f
5:  // The rest.
    dltop_level
    dec rcx
    jnz 5b
6:  dltop_advance rax, {terms}
    test rax, rax
    jz 7f
    mov rcx, [rdi + {terms} + {inner}]
    dltop_each_row dltop_add
7:  dltop_advance rax, {target}
    mov rcx, [rdi + {target} + {inner}]
    dltop_each_row dltop_store
    dec rsi
    jnz 2b

.irp name, each_row, multiply, add, store, level, advance
.purgem dltop_\name
.endr
