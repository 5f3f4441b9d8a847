//! What the probe does when the program calls a built-in function that no op shows.

use std::ffi::c_int;

use dltop_pytorch_core::{Event, Observation, Sink};
use dltop_trace::{EscapeKind, ExitCause, MarkKind, Role};

use super::context::Context;
use super::host::{HOST, Host};
use super::process::{PROBE, Probe};
use super::thread::{Thread, on_thread};
use super::{
    cells, census, collector, gpu, heap, lifecycle, ops, settings, test_runner, training, workers,
};
use crate::sys::Tensor;
use crate::sys::python::Gil;
use crate::sys::python::hooks::{Access, Intercepted};

pub fn intercept(call: Intercepted<'_>) {
    // These are followed even before the probe is installed, as another thread may run meanwhile.
    match &call {
        Intercepted::ForwardMode { is_on } => ops::set_forward_mode(*is_on),
        Intercepted::ForcedCollection { is_over } => collector::set_forced(!is_over),
        Intercepted::Cell(code) => cells::lock().add_running(code),
        _ => {}
    }
    let Some(host) = HOST.get() else { return };
    match call {
        Intercepted::ForwardMode { .. } | Intercepted::ForcedCollection { .. } => {}
        Intercepted::CollectionStarts => collector::starts(),
        Intercepted::CollectionEnded { freed } => collector::ended(freed),
        Intercepted::Sets(kind) => {
            settings::note_setter(host, kind);
            lifecycle::start_for_a_worker(host);
        }
        Intercepted::Cell(_) => {
            if let Some(probe) = PROBE.get() {
                probe.write_between_windows(|state, _| state.steps.note_fresh_start());
            }
        }
        Intercepted::TensorAccess(tensor, access) => escape(tensor, access),
        Intercepted::GraphCapture => note_graph(None),
        Intercepted::GraphReplay => {
            outside_ops(host, |probe, context| {
                _ = context.observe(probe, Observation::CompiledCall);
            });
            note_graph(Some(MarkKind::GraphReplay));
        }
        Intercepted::GraphReplayed => while_capturing(|probe, _| gpu::timing::mark_queue(probe)),
        Intercepted::Exit { has_failed } => {
            heap::note_exit(if has_failed { ExitCause::Error } else { ExitCause::Done });
            lifecycle::finish();
        }
        Intercepted::Write => {
            if let Some(probe) = PROBE.get().filter(|probe| probe.role == Role::PoolWorker) {
                on_thread(probe, |thread| end_task(probe, thread));
            }
        }
        Intercepted::ModuleCall(gil) => {
            learn_module_path(gil);
            if host.python.is_calling_an_outermost_module() {
                let has_grad = host.torch.functions.modes().grad;
                outside_ops(host, |probe, context| {
                    context.observe(probe, Observation::ModuleCall { has_grad });
                    training::module_called(probe, context, gil, has_grad);
                });
                while_capturing(|probe, it| census::module_called(probe, &mut it.context, gil));
            }
        }
        Intercepted::GradMode(gil) => {
            if PROBE.get().is_some_and(|probe| probe.census.wants_optimizer()) {
                while_capturing(|probe, it| census::optimizer_running(probe, &mut it.context, gil));
            }
        }
        Intercepted::EnvironmentChanged => test_runner::environment_changed(),
        Intercepted::FileOpened { file, descriptor } => file_opened(host, file, descriptor),
        Intercepted::FileClose { file } => while_capturing(|probe, thread| {
            thread.files.close(probe, &mut thread.context, &thread.ranges, file);
        }),
        Intercepted::RangeEnding(gil) => {
            if host.python.is_running_one_of(&["__exit__"]) {
                outside_ops(host, |probe, context| training::range_ending(probe, context, gil));
            }
        }
        Intercepted::Backward(gil, root) => {
            outside_ops(host, |probe, context| {
                context.observe(probe, Observation::Backward);
                training::backward_starting(probe, context, gil, root);
            });
            while_capturing(|probe, it| census::backward_starting(probe, &mut it.context, gil));
            PROBE.get().inspect(|probe| probe.census.enter_backward());
            // Anomaly mode may be on for a part of the step alone.
            if host.torch.functions.is_detecting_anomalies() {
                while_capturing(|probe, thread| thread.context.record_settings(probe));
            }
            host.switchboard.enter_backward();
        }
        Intercepted::AfterBackward => {
            host.switchboard.leave_backward();
            PROBE.get().inspect(|probe| probe.census.leave_backward());
            while_capturing(|probe, thread| census::backward_ended(probe, &mut thread.context));
        }
    }
}

fn while_capturing(body: impl FnOnce(&'static Probe, &mut Thread)) {
    if let Some(probe) = PROBE.get().filter(|probe| probe.is_capturing()) {
        on_thread(probe, |thread| body(probe, thread));
    }
}

/// Runs `body` while somebody watches, unless the call is part of an op or of a backward pass.
fn outside_ops(host: &Host, body: impl FnOnce(&'static Probe, &mut Context)) {
    let probe = PROBE.get().filter(|it| it.recorder.is_recording() && it.role != Role::Worker);
    if let Some(probe) = probe.filter(|_| host.torch.functions.backward_pass().is_none()) {
        on_thread(probe, |thread| {
            if thread.ops.last_time().is_none() {
                body(probe, &mut thread.context);
            }
        });
    }
}

fn escape(tensor: Tensor<'_>, access: Access) {
    let kind = match access {
        Access::Export => EscapeKind::Exported,
        Access::Read | Access::Storage => EscapeKind::Read,
        Access::Overwrite => EscapeKind::Overwritten,
    };
    let may_write_later = matches!(access, Access::Export | Access::Storage);
    while_capturing(|probe, thread| {
        thread.context.write(probe, |state, sink, path| {
            if let Some(storage) = tensor.storage() {
                let weak = || storage.downgrade();
                state.lineage.storages.escape(sink, storage.info(), weak, kind, may_write_later);
            }
            if access == Access::Overwrite {
                state.mark_unseen_reads(sink, path.thread);
            }
        });
    });
}

fn note_graph(mark: Option<MarkKind>) {
    while_capturing(|probe, thread| {
        thread.context.write(probe, |state, sink, path| {
            state.note_graph(sink, path.thread);
            if let Some(kind) = mark {
                sink.push(Event::Mark { thread: path.thread, stack: None, kind });
            }
        });
    });
}

fn learn_module_path(gil: Gil<'_>) {
    if PROBE.get().is_some_and(|probe| probe.modules.wants_call()) {
        while_capturing(|probe, thread| {
            let entered = probe.recorder.now();
            probe.host.with_frames(|frames| probe.modules.learn(frames, gil));
            thread.context.write_aside(probe, entered, |_, _| ());
        });
    }
}

fn file_opened(host: &Host, file: usize, descriptor: c_int) {
    if host.with_frames(|frames| frames.is_importing()) {
        host.sources.note_import(descriptor);
        gpu::kernels::note_import(descriptor);
        return while_capturing(|_, thread| thread.files.forget(file));
    }
    lifecycle::start_for_a_file(host);
    while_capturing(|probe, thread| {
        thread.files.open(probe, &mut thread.context, file, descriptor);
    });
}

/// A pool's worker is about to write to a pipe. If that is a task's result, the pool may kill the
/// worker as soon as it has it, so the task's last step is ended and its events are written first.
fn end_task(probe: &Probe, thread: &mut Thread) {
    let (host, context) = (probe.host, &mut thread.context);
    if context.ops_started == thread.ops_at_last_task
        || !host.with_frames(|frames| workers::is_in_main_loop(frames, &host.sources))
    {
        return;
    }
    thread.ops_at_last_task = context.ops_started;
    let has_extensions = host.extensions.any();
    context.write_between_windows(probe, |state, sink, path| {
        let now = probe.now();
        state.steps.leave_all(now.time);
        state.mark_steps(sink, probe, has_extensions, now);
        sink.push(Event::Mark { thread: path.thread, stack: None, kind: MarkKind::TaskDone });
    });
    probe.recorder.flush_and_wait();
}
