//! Reads one rank's dump of PyTorch's flight recorder, which lists its latest collectives.

mod pickle;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use dltop_trace::{
    BlindSpot, CallId, Capabilities, Collective, CollectiveKind, Group, GroupId, Location,
    Numbering, Owner, Process, Record, Role, StackId, Stall, StalledCall, StreamId, Timestamp,
};
use foldhash::HashMap;
use memchr::memmem;
use serde::Deserialize;

use crate::error::Cause;
use crate::input::{Input, Opened};
use crate::{Error, Progress};

/// The default of 2,000 entries takes about 1 MB with their stacks.
const MAX_BYTES: u64 = 64 << 20;
/// So many of each group's latest calls are compared across the ranks.
const LATEST_IN_A_GROUP: usize = 64;
const EMPTY: &str = "A dump lists no collective, so a hang may be hidden. Its rank made none, or the \
                     flight recorder was off: `TORCH_FR_BUFFER_SIZE=2000` switches it on.";

#[derive(Deserialize)]
struct Dump {
    #[serde(default)]
    version: String,
    #[serde(default)]
    pg_config: BTreeMap<String, GroupConfig>,
    #[serde(default)]
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct GroupConfig {
    #[serde(default)]
    desc: String,
    /// A list, as text.
    ranks: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// The group's name and description.
    process_group: (String, String),
    #[serde(alias = "seq_id")]
    collective_seq_id: u64,
    p2p_seq_id: u64,
    /// `nccl:all_reduce`, `nccl:send 0->1`.
    profiling_name: String,
    input_sizes: Vec<Vec<u64>>,
    input_dtypes: Vec<String>,
    state: String,
    retired: bool,
    /// Innermost first.
    frames: Vec<EntryFrame>,
}

#[derive(Deserialize)]
struct EntryFrame {
    name: String,
    filename: String,
    line: u32,
}

/// Whether a pickle or a JSON object starts with a dump's keys.
pub(crate) fn starts_a_dump(start: &[u8]) -> bool {
    let has = |key: &str| memmem::find(start, key.as_bytes()).is_some();
    match start.trim_ascii_start() {
        [0x80, 2..=5, ..] => has("pg_config") || has("version") && has("entries"),
        [b'{', ..] => {
            has("\"pg_status\"") && !has("distributedInfo")
                || has("\"entries\"") && has("\"collective_seq_id\"")
        }
        _ => false,
    }
}

pub(crate) fn convert(
    input: &mut Input,
    stream: StreamId,
    progress: &Progress,
    sink: &mut dyn FnMut(StreamId, Record),
) -> Result<(), Error> {
    let opened = input.open()?;
    let named = |cause| Error::new(&input.path, cause);
    let dump = read(opened).map_err(named)?;
    progress.read(input.size.unwrap_or(0), false);
    let process = Process {
        pid: 0,
        rank: Some(rank_in(&input.path).map_err(named)?),
        role: Role::Main,
        command: Vec::new(),
        framework: format!("flight recorder {}", dump.version),
        started_unix_ns: 0,
        capabilities: Capabilities::IMPORTED
            | Capabilities::UNTIMED
            | Capabilities::COLLECTIVES
            | Capabilities::STALLS
            | Capabilities::ONLY_STALLS,
    };
    sink(stream, process.into());
    if dump.entries.is_empty() {
        sink(stream, BlindSpot { text: EMPTY.into() }.into());
    }
    let (numbering, groups) = Default::default();
    Converter { emit: &mut |record| sink(stream, record), numbering, groups }.convert(&dump);
    Ok(())
}

fn read(opened: Opened) -> Result<Dump, Cause> {
    let Opened::Flight(contents) = opened else {
        return Err(Cause::Foreign("it changed while it was being read"));
    };
    let mut bytes = Vec::new();
    if contents.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(Cause::Dump(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20)));
    }
    let dump = match bytes.first() {
        Some(0x80) => {
            serde_json::from_value(pickle::read(&bytes).map_err(|why| Cause::Dump(why.into()))?)
        }
        _ => serde_json::from_slice(&bytes),
    };
    dump.map_err(|error| Cause::Dump(error.to_string()))
}

/// A dump does not say whose it is. Torch ends the file's name with the rank.
fn rank_in(path: &Path) -> Result<u32, Cause> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let last = name.rsplit(|it: char| !it.is_ascii_digit()).find_map(|digits| digits.parse().ok());
    last.ok_or_else(|| {
        Cause::Dump("only its name can give its rank, and that has no number".into())
    })
}

struct Converter<'a> {
    emit: &'a mut dyn FnMut(Record),
    numbering: Numbering,
    groups: HashMap<&'a str, (GroupId, Vec<u32>)>,
}

impl<'a> Converter<'a> {
    fn convert(&mut self, dump: &'a Dump) {
        // Gloo lists its groups without their names, so only one that is alone can be matched.
        let only = dump.pg_config.values().next().filter(|_| dump.pg_config.len() == 1);
        let named = dump.pg_config.iter().filter(|(name, _)| !name.is_empty());
        let listed = named.map(|(name, config)| (name, &config.desc, Some(config)));
        let used = dump.entries.iter().map(|it| (&it.process_group.0, &it.process_group.1, only));
        for (name, description, config) in listed.chain(used) {
            self.define_group(name, description, config);
        }
        let calls = Vec::from_iter(dump.entries.iter().filter_map(|entry| self.call(entry)));
        let mut left = HashMap::<GroupId, usize>::default();
        for call in &calls {
            (self.emit)(call.collective.into());
            *left.entry(call.collective.call.group).or_default() += 1;
        }
        for call in calls {
            let left = left.entry(call.collective.call.group).or_default();
            if *left <= LATEST_IN_A_GROUP || call.is_open == Some(true) {
                (self.emit)(call.into());
            }
            *left -= 1;
        }
        (self.emit)(Stall { since: Timestamp(0), time: Timestamp(0), parent: 0 }.into());
    }

    fn define_group(&mut self, name: &'a str, description: &str, config: Option<&GroupConfig>) {
        if self.groups.contains_key(name) {
            return;
        }
        let id = GroupId(self.groups.len() as u32);
        let members: Vec<u32> =
            config.and_then(|it| serde_json::from_str(&it.ranks).ok()).unwrap_or_default();
        self.groups.insert(name, (id, members.clone()));
        let (name, description) = (name.to_owned(), description.to_owned());
        let group = Group {
            id,
            name,
            description,
            backend: String::new(),
            members,
            job: 0,
            is_counted_whole: true,
        };
        (self.emit)(group.into());
    }

    /// `None` for an entry that only closes a batch of others.
    fn call(&mut self, entry: &'a Entry) -> Option<StalledCall> {
        let name = entry.profiling_name.rsplit(':').next()?;
        let kind = CollectiveKind::named(name)?;
        let (group, members) = self.groups.get(&*entry.process_group.0)?;
        let is_between_two = kind.is_between_two();
        let peer =
            name.rsplit(['>', '-']).next().and_then(|it| members.get(it.parse::<usize>().ok()?));
        let sequence = if is_between_two { entry.p2p_seq_id } else { entry.collective_seq_id };
        let call = CallId {
            group: *group,
            kind,
            sequence,
            peer: peer.copied().filter(|_| is_between_two),
        };
        // A call that has timed out is retired too, and Gloo marks none as completed.
        let is_open = match (&*entry.state, entry.retired) {
            ("completed", _) => Some(false),
            (_, true) => is_between_two.then_some(false),
            (_, false) => Some(true),
        };
        let stack =
            entry.frames.iter().rev().fold(None, |caller, frame| Some(self.stack(caller, frame)));
        let collective =
            Collective { call, bytes: entry.bytes(), bucket: None, stack, time: Timestamp(0) };
        Some(StalledCall { collective, is_open })
    }

    fn stack(&mut self, caller: Option<StackId>, frame: &'a EntryFrame) -> StackId {
        let mut name = |text| self.numbering.name(text, &mut *self.emit);
        let (file, function) = (name(&frame.filename), Some(name(&frame.name)));
        let owner = Owner::of_python_file(&frame.filename);
        let location =
            Location { file, function, line: frame.line, column: 0, end_column: 0, owner };
        self.numbering.stack(caller, location, &mut *self.emit)
    }
}

impl Entry {
    /// The size of its inputs. An all-gather's may differ between ranks, and so says nothing.
    fn bytes(&self) -> u64 {
        if CollectiveKind::named(self.profiling_name.rsplit(':').next().unwrap_or_default())
            == Some(CollectiveKind::AllGather)
        {
            return 0;
        }
        let size = |(shape, dtype): (&Vec<u64>, &String)| {
            let element_bytes = match &**dtype {
                "Double" | "Long" | "UInt64" | "ComplexFloat" => 8,
                "Float" | "Int" | "UInt32" => 4,
                "Half" | "BFloat16" | "Short" | "UInt16" => 2,
                "ComplexDouble" => 16,
                _ => 1,
            };
            shape.iter().fold(element_bytes, |bytes: u64, &length| bytes.saturating_mul(length))
        };
        self.input_sizes.iter().zip(&self.input_dtypes).map(size).fold(0, u64::saturating_add)
    }
}
