//! Which records go when there are too many: those of whoever has most.
//!
//! Nobody gets a further share by making up an identity. A record is charged to the caller behind any
//! impersonation, the ServiceAccounts of a namespace have one share between them, and what the daemons delete
//! is charged to whoever deleted its namespace, its definition or its owner.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use flyball_api::Uid;
use smol_str::SmolStr;

use super::HEADROOM;
use crate::access::account_of;
use crate::history::{
    HistoryLimits,
    record::{Entry, Record, weight},
};
use crate::registry::DEFINITIONS;

/// Of one caller's records, those of an object that are beyond one part in this many of the limit go first.
const OBJECT_SHARE: usize = 16;
/// A deletion that takes this much, with all that followed from it, is not routine.
const LARGE_DELETION_BYTES: usize = 256 << 10;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Tenant {
    User(SmolStr),
    Namespace(SmolStr),
}

struct Candidate {
    entry: Entry,
    weight: usize,
    /// The position of the change that this one followed from, or else its own.
    cause: usize,
    tenant: Tenant,
    caller: SmolStr,
    is_deletion: bool,
    /// Whether its cause counts what followed, so that an undo will miss this record.
    is_counted: bool,
    is_doomed: bool,
}

/// `entries` come oldest first. Those that are damaged go too, if any must.
pub fn among(entries: Vec<Entry>, limits: HistoryLimits) -> Vec<Entry> {
    let room = |limit: usize| limit - limit / HEADROOM;
    if entries.iter().map(|entry| weight(&entry.key, &entry.value)).sum::<usize>() <= room(limits.routine()) {
        return Vec::new();
    }
    let (mut candidates, mut doomed) = charge(entries);
    let order = order_of_leaving(&candidates, limits.routine() / OBJECT_SHARE);
    let mut by_cause = vec![0; candidates.len()];
    candidates.iter().for_each(|candidate| by_cause[candidate.cause] += candidate.weight);

    let is_large =
        |candidate: &Candidate| candidate.is_deletion && by_cause[candidate.cause] >= LARGE_DELETION_BYTES;
    if limits.routine() < limits.bytes {
        let routine: Vec<_> = order.iter().copied().filter(|&at| !is_large(&candidates[at])).collect();
        evict(&mut candidates, &routine, room(limits.routine()));
    }

    // One huge deletion must not cost its author, who may be tidying up after another, all else.
    let room = room(limits.bytes);
    let mut total: usize = candidates.iter().filter(|it| !it.is_doomed).map(|it| it.weight).sum();
    for &at in &order {
        let candidate = &mut candidates[at];
        if total > room
            && candidate.is_counted
            && !candidate.is_doomed
            && by_cause[candidate.cause] > room / 4 * 3
        {
            candidate.is_doomed = true;
            by_cause[candidate.cause] -= candidate.weight;
            total -= candidate.weight;
        }
    }
    evict(&mut candidates, &order, room);
    doomed.extend(candidates.into_iter().filter(|it| it.is_doomed).map(|it| it.entry));
    doomed
}

/// Also returns the entries that are damaged.
fn charge(entries: Vec<Entry>) -> (Vec<Candidate>, Vec<Entry>) {
    let (mut candidates, mut damaged) = (Vec::<Candidate>::new(), Vec::new());
    // Where the deletion of each object, and of each definition, is among the candidates.
    let (mut deleted, mut definitions) = (HashMap::<Uid, usize>::new(), HashMap::<SmolStr, usize>::new());
    for entry in entries {
        let Some(record) = entry.read() else {
            damaged.push(entry);
            continue;
        };
        let (header, target) = (&record.header, &record.target);
        let identity = record.is_deletion().then(|| record.identity()).flatten();
        let parent = identity.as_ref().filter(|_| header.by_daemon).and_then(|(_, owners)| {
            let namespace = header.namespace_uid.as_ref().and_then(|uid| deleted.get(uid));
            let owner = || owners.iter().find_map(|uid| deleted.get(uid));
            namespace.or_else(owner).or_else(|| definitions.get(target.resource.as_str()))
        });
        let (cause, (tenant, caller), is_counted) = match parent.map(|&at| &candidates[at]) {
            Some(parent) => (parent.cause, (parent.tenant.clone(), parent.caller.clone()), parent.is_counted),
            None => (candidates.len(), payer(&record), header.contents.is_some()),
        };
        if let Some((uid, _)) = identity {
            deleted.entry(uid).or_insert(candidates.len());
        }
        if target.resource == DEFINITIONS && record.is_deletion() {
            definitions.insert(target.key.name.clone(), candidates.len());
        } else if target.resource == DEFINITIONS && header.action == crate::history::Action::Created {
            definitions.remove(&target.key.name);
        }
        let (weight, is_deletion) = (weight(&entry.key, &entry.value), record.is_deletion());
        candidates.push(Candidate {
            entry,
            weight,
            cause,
            tenant,
            caller,
            is_deletion,
            is_counted,
            is_doomed: false,
        });
    }
    (candidates, damaged)
}

/// Anybody in a namespace can keep the daemons busy there, so that is charged to the namespace.
fn payer(Record { header, target, .. }: &Record) -> (Tenant, SmolStr) {
    let caller = header.impersonator.as_ref().unwrap_or(&header.user).clone();
    let namespace = match account_of(&caller) {
        Some(account) => Some(account.namespace),
        None => {
            Some(target.key.namespace.clone()).filter(|namespace| header.by_daemon && !namespace.is_empty())
        }
    };
    (namespace.map_or_else(|| Tenant::User(caller.clone()), Tenant::Namespace), caller)
}

/// The order in which each caller's records go: the older changes to a busy object, and then the oldest.
///
/// A deletion that has counted its contents outlasts them, and loses the largest first. Any other goes before
/// what followed from it, so that it is never undone in part without a word.
fn order_of_leaving(candidates: &[Candidate], object_share: usize) -> Vec<usize> {
    let mut by_object = HashMap::<(&str, &str), usize>::new();
    let mut ranks: Vec<_> = (candidates.iter().enumerate().rev())
        .map(|(at, candidate)| {
            let later = by_object.entry((candidate.entry.object(), &candidate.caller)).or_default();
            let is_within_share = *later <= object_share || candidate.cause != at;
            *later += candidate.weight;
            let in_group = candidate.is_counted.then_some((candidate.cause == at, Reverse(candidate.weight)));
            (is_within_share, candidate.cause, in_group, at)
        })
        .collect();
    ranks.sort_unstable();
    ranks.into_iter().map(|(.., at)| at).collect()
}

/// Dooms some of `order` until the rest fit: each time, the next of the heaviest tenant's heaviest caller.
fn evict(candidates: &mut [Candidate], order: &[usize], room: usize) {
    let mut queues = BTreeMap::<Tenant, BTreeMap<SmolStr, (usize, Vec<usize>)>>::new();
    for &at in order.iter().rev().filter(|&&at| !candidates[at].is_doomed) {
        let Candidate { tenant, caller, weight, .. } = &candidates[at];
        let (load, queue) = queues.entry(tenant.clone()).or_default().entry(caller.clone()).or_default();
        *load += weight;
        queue.push(at);
    }
    let mut tenants: Vec<BinaryHeap<_>> =
        queues.into_values().map(|callers| callers.into_values().collect()).collect();
    let loads = tenants.iter().map(|callers| callers.iter().map(|(load, _)| load).sum::<usize>());
    let mut heaviest: BinaryHeap<(usize, usize)> = loads.zip(0..).collect();
    let mut total: usize = heaviest.iter().map(|(load, _)| load).sum();
    while total > room
        && let Some((tenant_load, tenant)) = heaviest.pop()
        && let Some((caller_load, mut queue)) = tenants[tenant].pop()
        && let Some(at) = queue.pop()
    {
        let weight = candidates[at].weight;
        candidates[at].is_doomed = true;
        total -= weight;
        tenants[tenant].push((caller_load - weight, queue));
        heaviest.push((tenant_load - weight, tenant));
    }
}
