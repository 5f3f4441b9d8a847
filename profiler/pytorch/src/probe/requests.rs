//! What the Python side asks for, apart from calibration.

use std::path::PathBuf;
use std::{env, fs};

use dltop_pytorch_core::Schema;
use dltop_trace::spool;
use serde::Deserialize;

use super::cells::{self, EarlierCell};
use super::extensions::Extensions;
use super::host::{HOST, Host};
use super::lifecycle::{self, Setup};
use super::python_events::PythonEvent;
use super::schemas::Schemas;
use super::sources::Sources;
use super::switchboard::Switchboard;
use super::{callbacks, collectives, compiler, fork, heap, hooks};
use crate::sys::entry::Handler;
use crate::sys::python::hooks::{Intercepted, watched};
use crate::sys::torch::{Backend, CallbackLock};
use crate::sys::{Failure, Python, Torch, cuda, os};

/// In the order in which they come.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// The program is about to import torch.
    Announce(()),
    /// The program is running already, and its socket is to go in this folder.
    Attach(PathBuf),
    /// Calibration has passed.
    Start(Settings),
    /// It has failed.
    StandDown {
        framework: String,
        reason: String,
    },
    /// Opens the socket without waiting for an op.
    Listen(()),
    Emit(PythonEvent),
    Compiler(compiler::Message),
    Forked(()),
    Finish(()),
}

#[derive(Deserialize)]
pub struct Settings {
    framework: String,
    torch_folder: String,
    framework_folders: Vec<String>,
    ops: Vec<Schema>,
    started: Option<f64>,
    sees_compilations: bool,
    sees_collectives: bool,
    cells: Vec<EarlierCell>,
}

pub struct Requests;

impl Handler for Requests {
    type Request = Request;
    type Group = collectives::Description;

    fn serve(request: Request) -> Result<(), Failure> {
        match request {
            Request::Announce(()) => announce(),
            Request::Attach(home) => _ = lifecycle::ATTACHED_FROM.set(home),
            Request::Start(settings) => install(settings)?,
            Request::StandDown { framework, reason } => lifecycle::stand_down(framework, &reason),
            Request::Listen(()) => _ = lifecycle::start(),
            Request::Emit(event) => event.emit(),
            Request::Compiler(message) => message.handle(),
            Request::Forked(()) => {
                if let Some(host) = HOST.get() {
                    // A child that was forked between its parent's windows has its own first window.
                    host.switchboard.end_pause();
                }
            }
            Request::Finish(()) => lifecycle::finish(),
        }
        Ok(())
    }

    fn intercept(call: Intercepted<'_>) {
        hooks::intercept(call);
    }

    fn watch_backend(backend: Backend, group: Self::Group) {
        collectives::watch(backend, group);
    }
}

/// Shows dltop that this process is watched, by mapping a file of the spool. A mapping is seen from
/// outside, passes to forked children and ends at an `exec`, just as the probe does.
fn announce() {
    if let Some(folder) = env::var_os(spool::SPOOL_VARIABLE)
        && let Ok(file) = fs::File::open(spool::lock_file(&PathBuf::from(folder)))
    {
        os::map_for_good(&file);
    }
}

fn install(settings: Settings) -> Result<(), Failure> {
    let Settings { framework, torch_folder, framework_folders, ops, started, cells, .. } = settings;
    let (Some(python), Some(torch), Some(watched)) = (Python::get(), Torch::get(), watched())
    else {
        return Err("the probe was not calibrated".to_owned());
    };
    if HOST.get().is_some() {
        return Err("the probe is installed already".to_owned());
    }
    let libraries = format!("{torch_folder}/lib");
    let callback_lock = CallbackLock::find(&libraries)?;
    fork::install_handlers();
    let _setup = Setup::lock();
    cells.into_iter().for_each(|cell| cells::lock().add_earlier(cell));
    cuda::find_torch(&libraries);
    super::gpu::kernels::prepare(&libraries);
    let host = HOST.get_or_init(|| Host {
        framework,
        python,
        torch,
        schemas: Schemas::new(ops),
        extensions: Extensions::new(&torch_folder),
        sources: Sources::new(torch_folder, framework_folders, started),
        switchboard: Switchboard::new(&torch.functions, callbacks::all()),
        callback_lock,
        sees_compilations: settings.sees_compilations,
        sees_collectives: settings.sees_collectives,
        watched,
        sees_allocations: heap::watch(&libraries),
        libraries,
    });
    // It captures, until the probe starts and finds that nobody watches.
    host.switchboard.follow_mode();
    Ok(())
}
