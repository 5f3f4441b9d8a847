//! The control socket, through which viewers start and stop the recording, and debug the program.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use dltop_trace::control::{Channel, Reply, Request};

use crate::{Recorder, threads};

/// Listens at `path` on a thread of its own.
pub(crate) fn listen(path: PathBuf, recorder: Recorder) -> io::Result<PathBuf> {
    let listener = bind(&path)?;
    threads::spawn("dltop-control", move || {
        loop {
            match listener.accept() {
                Ok((socket, _)) => {
                    let recorder = recorder.clone();
                    let _ = threads::spawn("dltop-viewer", move || serve(socket, &recorder));
                }
                // The program has closed our descriptor, whose number may now be one of its own.
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EBADF | libc::ENOTSOCK)) =>
                {
                    return std::mem::forget(listener);
                }
                Err(_) => thread::sleep(Duration::from_secs(1)),
            }
        }
    })?;
    Ok(path)
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    // The name is our pid, so a socket that has it was left by a process that is dead.
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    // The folder keeps others out. This holds even if it is opened up later.
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

fn optimize(setting: Option<&str>) -> Result<Reply, String> {
    let offered = dltop_trace::switches::offered().ok_or("it has run no op on dltop's runtime")?;
    setting.map_or(Ok(()), |setting| offered.apply(setting))?;
    let switches = offered.states().into_iter().map(|(name, on)| (name.to_owned(), on)).collect();
    Ok(Reply::Optimizing { switches })
}

fn serve(socket: UnixStream, recorder: &Recorder) {
    let mut channel = Channel::new(socket);
    // The folder of its spool, while this connection watches.
    let mut watching = None;
    let mut step = None;
    let (mut watches_nan, mut debugs) = (false, false);
    loop {
        let reply = match channel.receive() {
            Ok(Some(Request::Describe)) => Reply::Described { process: recorder.process() },
            Ok(Some(request @ (Request::Watch | Request::Sample))) if watching.is_none() => {
                match recorder.add_viewer(request == Request::Watch, step.take()) {
                    Ok(spool) => {
                        watching = Some(spool.clone());
                        Reply::Watching { process: recorder.process(), spool }
                    }
                    Err(error) => Reply::Refused { reason: error.to_string() },
                }
            }
            Ok(Some(Request::NameStep { position })) if watching.is_none() => {
                step = Some(position);
                Reply::Described { process: recorder.process() }
            }
            Ok(Some(Request::Optimize { setting })) => {
                optimize(setting.as_deref()).unwrap_or_else(|reason| Reply::Refused { reason })
            }
            Ok(Some(Request::WatchNan)) if !watches_nan => {
                watches_nan = true;
                recorder.debugger().add_watcher();
                Reply::WatchingNan
            }
            Ok(Some(Request::Debug { command })) => {
                debugs = debugs || recorder.debugger().connect();
                let outcome = if debugs {
                    recorder.run_command(command)
                } else {
                    Err("another dltop is debugging it")
                };
                match outcome {
                    Ok(answer) => Reply::Debugging { answer },
                    Err(reason) => Reply::Refused { reason: reason.to_owned() },
                }
            }
            Ok(Some(_)) => Reply::Refused { reason: "this connection is watching already".into() },
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Reply::Refused {
                reason: "the program's recorder does not know this request".into(),
            },
            Ok(None) | Err(_) => break,
        };
        if channel.send(&reply).is_err() {
            break;
        }
    }
    if debugs {
        recorder.debugger().disconnect();
    }
    if watches_nan {
        recorder.debugger().remove_watcher();
    }
    if let Some(spool) = watching {
        recorder.remove_viewer(&spool);
    }
}
