//! Which records go when there are too many: those of whoever has most.
//!
//! Nobody gets a further share by making up an identity. A record is charged to the caller behind any
//! impersonation, and a token's records to whoever asked for the token. Otherwise the ServiceAccounts of a namespace
//! have one share between them. What the daemons delete is charged to whoever deleted its namespace, its
//! definition or its owner.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use flyball_api::Uid;
use smol_str::SmolStr;

use crate::history::{
    HEADROOM_DIVISOR, HistoryLimits,
    record::{self, ChangeType, Entry, Record},
};
use crate::{registry::DEFINITIONS, users};

/// Of one caller's records, those of an object that are beyond one part in this many of the limit go first.
const OBJECT_SHARE_DIVISOR: usize = 16;
/// A deletion that takes this much, with all that followed from it, is not routine.
const LARGE_DELETION_BYTES: usize = 256 << 10;

/// Who has a share of the history. Within it, each caller has a share again.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Tenant {
    User(SmolStr),
    Namespace(SmolStr),
}

struct Candidate {
    entry: Entry,
    size: usize,
    /// The position of the change that this one followed from, or else its own.
    cause: usize,
    tenant: Tenant,
    caller: SmolStr,
    is_deletion: bool,
    /// Whether its cause counts what followed, so that an undo will miss this record.
    is_counted: bool,
    is_surplus: bool,
}

/// `entries` come oldest first. Those that are damaged go too, if any must.
pub fn among(entries: Vec<Entry>, limits: HistoryLimits) -> Vec<Entry> {
    let room = |limit: usize| limit - limit / HEADROOM_DIVISOR;
    if entries.iter().map(|entry| record::size(&entry.key, &entry.value)).sum::<usize>()
        <= room(limits.routine())
    {
        return Vec::new();
    }
    let (mut candidates, mut surplus) = charge(entries);
    let order = removal_order(&candidates, limits.routine() / OBJECT_SHARE_DIVISOR);
    let mut by_cause = vec![0; candidates.len()];
    candidates.iter().for_each(|candidate| by_cause[candidate.cause] += candidate.size);

    let is_large =
        |candidate: &Candidate| candidate.is_deletion && by_cause[candidate.cause] >= LARGE_DELETION_BYTES;
    if limits.routine() < limits.bytes {
        let routine: Vec<_> = order.iter().copied().filter(|&at| !is_large(&candidates[at])).collect();
        mark_surplus(&mut candidates, &routine, room(limits.routine()));
    }

    // One huge deletion must not push out all other records of its author, who may be tidying up after somebody else.
    let room = room(limits.bytes);
    let mut total: usize = candidates.iter().filter(|it| !it.is_surplus).map(|it| it.size).sum();
    for &at in &order {
        let candidate = &mut candidates[at];
        if total > room
            && candidate.is_counted
            && !candidate.is_surplus
            && by_cause[candidate.cause] > room / 4 * 3
        {
            candidate.is_surplus = true;
            by_cause[candidate.cause] -= candidate.size;
            total -= candidate.size;
        }
    }
    mark_surplus(&mut candidates, &order, room);
    surplus.extend(candidates.into_iter().filter(|it| it.is_surplus).map(|it| it.entry));
    surplus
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
            None => (candidates.len(), charged_to(&record), header.contents.is_some()),
        };
        if let Some((uid, _)) = identity {
            deleted.entry(uid).or_insert(candidates.len());
        }
        if target.resource == DEFINITIONS && record.is_deletion() {
            definitions.insert(target.key.name.clone(), candidates.len());
        } else if target.resource == DEFINITIONS && header.action == ChangeType::Created {
            definitions.remove(&target.key.name);
        }
        let (size, is_deletion) = (record::size(&entry.key, &entry.value), record.is_deletion());
        candidates.push(Candidate {
            entry,
            size,
            cause,
            tenant,
            caller,
            is_deletion,
            is_counted,
            is_surplus: false,
        });
    }
    (candidates, damaged)
}

/// Returns the tenant and the caller.
fn charged_to(Record { header, target, .. }: &Record) -> (Tenant, SmolStr) {
    let caller = header.impersonator.as_ref().unwrap_or(&header.user);
    let origin = header.token_requester.as_ref().unwrap_or(caller);
    let tenant = match users::service_account(origin) {
        Some(account) => Tenant::Namespace(account.namespace),
        // Anybody in a namespace can keep the daemons busy there.
        None if header.by_daemon && !target.key.namespace.is_empty() => {
            Tenant::Namespace(target.key.namespace.clone())
        }
        None => Tenant::User(origin.clone()),
    };
    (tenant, caller.clone())
}

/// The order in which each caller's records go: the older changes to a busy object, and then the oldest.
///
/// A deletion that has counted its contents outlasts them, and loses the largest first. Any other goes before
/// what followed from it, so that it is never undone in part without a warning.
fn removal_order(candidates: &[Candidate], object_share: usize) -> Vec<usize> {
    let mut by_object = HashMap::<(&str, &str), usize>::new();
    let mut ranks: Vec<_> = (candidates.iter().enumerate().rev())
        .map(|(at, candidate)| {
            let later = by_object.entry((candidate.entry.object(), &candidate.caller)).or_default();
            let is_within_share = *later <= object_share || candidate.cause != at;
            *later += candidate.size;
            let in_group = candidate.is_counted.then_some((candidate.cause == at, Reverse(candidate.size)));
            (is_within_share, candidate.cause, in_group, at)
        })
        .collect();
    ranks.sort_unstable();
    ranks.into_iter().map(|(.., at)| at).collect()
}

/// Marks some of `order` as surplus until the rest fit: each time, the next of the largest tenant's largest caller.
fn mark_surplus(candidates: &mut [Candidate], order: &[usize], room: usize) {
    let mut queues = BTreeMap::<Tenant, BTreeMap<SmolStr, (usize, Vec<usize>)>>::new();
    for &at in order.iter().rev().filter(|&&at| !candidates[at].is_surplus) {
        let Candidate { tenant, caller, size, .. } = &candidates[at];
        let (bytes, queue) = queues.entry(tenant.clone()).or_default().entry(caller.clone()).or_default();
        *bytes += size;
        queue.push(at);
    }
    let mut tenants: Vec<BinaryHeap<_>> =
        queues.into_values().map(|callers| callers.into_values().collect()).collect();
    let totals = tenants.iter().map(|callers| callers.iter().map(|(bytes, _)| bytes).sum::<usize>());
    let mut largest: BinaryHeap<(usize, usize)> = totals.zip(0..).collect();
    let mut total: usize = largest.iter().map(|(bytes, _)| bytes).sum();
    while total > room
        && let Some((tenant_bytes, tenant)) = largest.pop()
        && let Some((caller_bytes, mut queue)) = tenants[tenant].pop()
        && let Some(at) = queue.pop()
    {
        let size = candidates[at].size;
        candidates[at].is_surplus = true;
        total -= size;
        tenants[tenant].push((caller_bytes - size, queue));
        largest.push((tenant_bytes - size, tenant));
    }
}
