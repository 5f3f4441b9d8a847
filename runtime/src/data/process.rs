//! Worker processes: this program again, with a socket as its standard input.

use std::any::type_name;
use std::env;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command};

use dltop_trace::Phase;
use dltop_trace::events::WORKER_VARIABLE;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Dataset;
use super::worker::{BatchRequest, Outcome, Worker};
use crate::context::{self, Site};
use crate::{DType, Device, Tensor, on_device};

/// A batch on its way between processes.
type Packed = Result<Vec<(DType, Vec<usize>, Vec<u8>)>, String>;

/// In a worker process for datasets of the type `D`, makes batches and then exits. Anywhere else it
/// returns at once.
///
/// A worker is the same program with the same arguments, so call this early in `main`, once for
/// each type that is given to [`Loader::processes`](super::Loader::processes).
#[track_caller]
pub fn serve<D: Dataset<Item = Vec<Tensor>> + DeserializeOwned>() {
    if env::var_os(WORKER_VARIABLE).is_none_or(|wanted| wanted != type_name::<D>()) {
        return;
    }
    let site = context::site();
    let ended = parent().and_then(|mut parent| {
        let dataset: D = context::in_phase(Phase::Input, site, || receive(&mut parent))?;
        loop {
            let outcome = receive::<BatchRequest>(&mut parent)?.fill(&dataset, site);
            let packed: Packed = outcome.and_then(|batch| batch.iter().map(pack).collect());
            send(&mut parent, &packed)?;
        }
    });
    exit(ended)
}

/// Ends a worker process that never called [`serve`], before it starts workers of its own.
pub(super) fn exit_if_worker() {
    if let Some(wanted) = env::var_os(WORKER_VARIABLE) {
        let problem = format!("the program must call data::serve::<{}>() first", wanted.display());
        exit(parent().and_then(|mut parent| {
            receive_bytes(&mut parent)?;
            loop {
                receive_bytes(&mut parent)?;
                send(&mut parent, &Packed::Err(problem.clone()))?;
            }
        }))
    }
}

fn exit(ended: io::Result<()>) -> ! {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match ended {
        Err(error) if !matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) => {
            let _ = writeln!(io::stderr(), "a worker of the data loader failed: {error}");
            process::exit(1)
        }
        _ => process::exit(0),
    }
}

/// Starts a process that is given `recipe`, the serialised dataset, and a thread that talks to it.
pub(super) fn spawn<D>(recipe: Vec<u8>, site: Site) -> io::Result<Worker> {
    let (socket, theirs) = UnixStream::pair()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(WORKER_VARIABLE, type_name::<D>());
    command.env(crate::settings::VARIABLE, crate::settings::current());
    let mut link =
        Link { child: command.stdin(OwnedFd::from(theirs)).spawn()?, socket, failure: None };
    let mut recipe = Some(recipe);
    Worker::spawn(move |request| {
        context::in_phase(Phase::Input, site, || link.fill(recipe.take(), &request))
    })
}

struct Link {
    child: Child,
    socket: UnixStream,
    failure: Option<String>,
}

impl Link {
    fn fill(&mut self, recipe: Option<Vec<u8>>, request: &BatchRequest) -> Outcome {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let sent = recipe.map_or(Ok(()), |recipe| send_bytes(&mut self.socket, &recipe));
        let reply = sent
            .and_then(|()| send(&mut self.socket, request))
            .and_then(|()| receive::<Packed>(&mut self.socket));
        let packed = reply.map_err(|error| {
            let ending =
                self.close().map_or_else(|_| error.to_string(), |status| status.to_string());
            self.failure
                .insert(format!("worker process {} has ended: {ending}", self.child.id()))
                .clone()
        })?;
        let unpack = |(dtype, shape, bytes): (_, Vec<_>, Vec<_>)| {
            on_device(Device::Cpu, || Tensor::from_bytes("from_slice", dtype, &bytes, &shape))
        };
        packed?.into_iter().map(|part| unpack(part).map_err(|error| error.to_string())).collect()
    }

    fn close(&mut self) -> io::Result<process::ExitStatus> {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.child.wait()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

fn parent() -> io::Result<UnixStream> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

fn pack(tensor: &Tensor) -> Result<(DType, Vec<usize>, Vec<u8>), String> {
    let bytes = tensor.to_bytes("send").map_err(|error| error.to_string())?;
    Ok((tensor.dtype(), tensor.shape().to_vec(), bytes))
}

fn send(socket: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    send_bytes(socket, &postcard::to_stdvec(message).map_err(io::Error::other)?)
}

fn send_bytes(socket: &mut UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&(bytes.len() as u64).to_le_bytes())?;
    socket.write_all(bytes)
}

fn receive<T: DeserializeOwned>(socket: &mut UnixStream) -> io::Result<T> {
    postcard::from_bytes(&receive_bytes(socket)?).map_err(io::Error::other)
}

fn receive_bytes(socket: &mut UnixStream) -> io::Result<Vec<u8>> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    socket.read_exact(&mut length)?;
    socket.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)?;
    Ok(bytes)
}
