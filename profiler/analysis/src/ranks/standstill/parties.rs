//! Groups the processes of a standstill, and puts the suspects first.

use std::collections::{BTreeMap, BTreeSet};

use super::{Member, Party};

/// Groups the members that do the same at the same lines.
pub(super) fn parties(members: &[Member<'_>]) -> Vec<Party> {
    let mut parties = BTreeMap::new();
    for member in members {
        let (threads, call) = (member.threads(), member.wait.as_ref().map(|wait| &wait.call));
        let are_workers = member.process.is_some_and(|it| it.role.is_worker());
        let main = threads
            .iter()
            .skip(1)
            .find(|thread| member.process.is_some_and(|it| it.pid == thread.id));
        let frames = threads.first().into_iter().chain(main).flat_map(|thread| &thread.frames);
        let lines = Vec::from_iter(
            frames.chain(call.and_then(|it| it.site.as_ref())).map(|it| (it.line, &it.file)),
        );
        // Each send and receive of a pipeline has another peer and group.
        let what = call
            .map(|it| (&it.name, it.bytes, it.peer.is_none().then_some((&it.group, it.sequence))));
        let key = (are_workers, member.is_suspect, member.state, lines, what);
        let (party, lists) = parties.entry(key).or_insert_with(|| {
            let party = Party {
                ranks: Vec::new(),
                pids: Vec::new(),
                streams: Vec::new(),
                are_workers,
                is_suspect: member.is_suspect,
                state: member.state,
                call: call.cloned(),
                waits_for: Vec::new(),
                threads: threads.to_vec(),
            };
            (party, BTreeSet::new())
        });
        party.ranks.extend(member.rank);
        party.pids.extend(member.process.map(|it| it.pid).filter(|&pid| pid != 0));
        party.streams.extend(member.process.map(|it| it.stream));
        // Ranks that wait in one call share their list.
        if lists.insert(member.missing().as_ptr()) {
            party.waits_for.extend(member.missing());
        }
    }
    let mut parties = Vec::from_iter(parties.into_values().map(|(party, _)| party));
    for party in &mut parties {
        for list in [&mut party.ranks, &mut party.waits_for] {
            list.sort_unstable();
            list.dedup();
        }
    }
    let suspects: BTreeSet<_> =
        parties.iter().filter(|it| it.is_suspect).flat_map(|it| it.ranks.clone()).collect();
    parties.sort_by_cached_key(|it| {
        // Those that wait for the suspects alone show best where it began.
        let others = it.waits_for.iter().filter(|rank| !suspects.contains(rank)).count();
        let closeness = (others > 0, !(it.waits_for.len() - others));
        let by_part = match it.is_suspect {
            true => (0, !it.are_workers, it.state, (false, 0), it.ranks.len()),
            false => (1, it.are_workers, it.state, closeness, !it.ranks.len()),
        };
        (by_part, it.ranks.first().copied(), it.pids.first().copied())
    });
    parties
}
