// rdi: the `Tiles`. rsi: how many are left. r8, r9: the left factor's steps. r11: the right one's.
// r13: the step of the extra work. Each row's sums are two of the vector registers 0 to 11.

// A tile's width of values.
.macro dltop_prefetch cache, place
    prefetch\cache [\place]
.if {vector} == 64
    prefetch\cache [\place + 64]
.endif
.endm

// `v` is ymm or zmm.
.macro dltop_tiles v

.macro dltop_each_row action
    \action 0, \v\()0, \v\()1, rax
    \action 1, \v\()2, \v\()3, rax+r8
    \action 2, \v\()4, \v\()5, rax+2*r8
    \action 3, \v\()6, \v\()7, rdx
    \action 4, \v\()8, \v\()9, rdx+r8
    \action 5, \v\()10, \v\()11, rdx+2*r8
.endm

.macro dltop_multiply row, low, high, factor
.if \row < {rows}
    vbroadcastss \v\()14, [\factor]
    vfmadd231ps \low, \v\()14, \v\()12
    vfmadd231ps \high, \v\()14, \v\()13
.endif
.endm

.macro dltop_add row, low, high, factor
.if \row < {rows}
    vaddps \low, \low, [rax]
    vaddps \high, \high, [rax + {vector}]
    add rax, rcx
.endif
.endm

.macro dltop_store row, low, high, factor
.if \row < {rows}
    vmovups [rax], \low
    vmovups [rax + {vector}], \high
    dltop_prefetch t0, rax+4*{vector}
    add rax, rcx
.endif
.endm

// rax, rdx: the left factor's rows 0 and 3. r10: the right one's line. r12: the extra work's place.
.macro dltop_level
    vmovups \v\()12, [r10]
    vmovups \v\()13, [r10 + {vector}]
.if {extra} == {prefetch}
    dltop_prefetch t1, r12
.elseif {extra} == {keep_left}
    // A store from a vector register would hold up the products.
.irp offset, 0, 8, 4*{rows}-8
    mov r14, [rax + \offset]
    mov [r12 + \offset], r14
.endr
.elseif {extra} == {keep_right}
    dltop_prefetch t1, r10+2*{vector}
    vmovups [r12], \v\()12
    vmovups [r12 + {vector}], \v\()13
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
.endm

.if {vector} == 64
    dltop_tiles zmm
.else
    dltop_tiles ymm
.endif

.irp name, prefetch, tiles, each_row, multiply, add, store, level, advance
.purgem dltop_\name
.endr
