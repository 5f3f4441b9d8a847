//! One file for each rule, with the rule's name.

mod alloc_in_loop;
mod checkpoint_stall;
mod dead_result;
mod gc_pause;
mod graph_break;
mod growing_concat;
mod hang;
mod host_sync;
mod input_wait;
mod memory_growth;
mod nan_origin;
mod out_of_memory;
mod plan_rebuild;
mod python_time;
mod recompile;
mod redundant_collective;
mod repeated_load;
mod repeated_op;
mod slow_setting;
mod step_invariant;
mod straggler;
mod temporaries;
