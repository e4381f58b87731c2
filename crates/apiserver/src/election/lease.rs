//! The writes of an election. Each goes down the ordinary write path, with the term's key in the same commit.

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, ObjectKey, Revision};
use flyball_store::{Expected, Transaction};
use futures::future::try_join_all;
use serde_json::{Value, json};
use smol_str::SmolStr;

use crate::commit::Committer;
use crate::json::text;
use crate::registry::LEASES;
use crate::write::{Intent, Write, Writer};
use crate::{Cache, Candidacy, Detail, Target, Term, User, WriteOptions, layout};

/// A Lease as the cache shows it.
pub struct State {
    /// Zero if there is no such Lease.
    pub revision: Revision,
    spec: Value,
}

impl State {
    pub fn was_renewed(&self) -> bool {
        self.spec["renewTime"] != self.spec["acquireTime"]
    }

    pub fn holder(&self) -> &str {
        text(&self.spec["holderIdentity"])
    }

    /// How long the Lease must stay as it is before another may take it.
    pub fn held_for(&self) -> Duration {
        let seconds = self.spec["leaseDurationSeconds"].as_u64().filter(|_| !self.holder().is_empty());
        Duration::from_secs(seconds.unwrap_or_default())
    }
}

/// The Leases, as one server reads and writes them for its candidates.
#[derive(Clone)]
pub struct Leases {
    writer: Arc<Writer>,
    committer: Arc<Committer>,
    server_name: SmolStr,
}

impl Leases {
    pub fn new(writer: Arc<Writer>, committer: Arc<Committer>, server_name: &str) -> Self {
        Self { writer, committer, server_name: server_name.into() }
    }

    pub fn cache(&self) -> &Cache {
        self.writer.cache()
    }

    pub fn read(&self, lease: &ObjectKey) -> State {
        let Some(lease) = self.cache().get(&LEASES, lease) else {
            return State { revision: Revision::ZERO, spec: Value::Null };
        };
        State {
            revision: lease.revision(),
            spec: lease.to_value(Detail::WithoutManagedFields)["spec"].clone(),
        }
    }

    /// Refuses a campaign for a Lease that could never exist.
    pub async fn check_creatable(&self, candidacy: &Candidacy) -> Result<(), ApiError> {
        if self.cache().get(&LEASES, &candidacy.lease).is_some() {
            return Ok(());
        }
        let intent = Intent::Create(json!({"metadata": {"name": candidacy.lease.name}}).into());
        let options = WriteOptions { dry_run: true, ..WriteOptions::own() };
        match self.write(&candidacy.lease, intent, options, Vec::new()).await {
            Err(error) if error.reason != ErrorReason::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    /// Fails unless the Lease is still in `state`.
    pub async fn acquire(&self, candidacy: &Candidacy, state: State) -> Result<Term, ApiError> {
        let Candidacy { lease, identity, duration_seconds } = candidacy;
        let transitions =
            state.spec["leaseTransitions"].as_i64().map_or(0, |count| (count + 1).min(i32::MAX.into()));
        let now = self.precise_time();
        let spec = json!({
            "holderIdentity": identity, "leaseDurationSeconds": duration_seconds,
            "acquireTime": now, "renewTime": now, "leaseTransitions": transitions,
        });
        let intent = if state.revision.is_zero() {
            Intent::Create(json!({"metadata": {"name": lease.name}, "spec": spec}).into())
        } else {
            Intent::merge(json!({"metadata": {"resourceVersion": state.revision}, "spec": spec}))
        };
        let grant = json!({"server": self.server_name, "holder": identity}).to_string();
        let begin = Transaction::new().put(layout::term(lease), grant);
        let revision = self.write(lease, intent, WriteOptions::own(), begin.writes).await?;
        Ok(Term { lease: lease.clone(), revision })
    }

    pub fn is_held(&self, term: &Term, holder: &str) -> bool {
        self.cache()
            .hidden(&layout::term(&term.lease))
            .is_some_and(|current| current.revision == term.revision)
            && self.read(&term.lease).holder() == holder
    }

    pub async fn renew(&self, term: &Term) -> Result<Revision, ApiError> {
        let intent = Intent::merge(json!({"spec": {"renewTime": self.precise_time()}}));
        self.write(&term.lease, intent, during(term), Vec::new()).await
    }

    /// Ends a term that may be over already. The Lease is vacated in the same commit, if `holder` still has it.
    pub async fn release(&self, term: &Term, holder: &str) -> Result<(), ApiError> {
        let (key, state) = (layout::term(&term.lease), self.read(&term.lease));
        let end = Transaction::new().delete(key.clone());
        if state.holder() == holder {
            let vacate = Intent::merge(
                json!({"metadata": {"resourceVersion": state.revision}, "spec": {"holderIdentity": null}}),
            );
            if self.write(&term.lease, vacate, during(term), end.writes.clone()).await.is_ok() {
                return Ok(());
            }
        }
        self.committer.commit(end.require(key, Expected::Revision(term.revision.0))).await.map(drop)
    }

    /// The streams that kept these terms alive ended with the previous process. A term that cannot be released,
    /// on a full disk for one, is left to expire.
    pub async fn release_own_terms(&self) {
        let releases = self.cache().hidden_under(layout::TERMS).into_iter().filter_map(|(key, hidden)| {
            let grant: Value = serde_json::from_slice(&hidden.value).ok()?;
            let term = Term { lease: layout::parse_term(&key)?, revision: hidden.revision };
            let is_own = grant["server"] == self.server_name.as_str() || !self.committer.store().is_shared();
            is_own.then_some(async move { self.release(&term, text(&grant["holder"])).await })
        });
        if let Err(error) = try_join_all(releases).await {
            tracing::warn!(%error, "cannot release the terms granted before the restart");
        }
    }

    async fn write(
        &self,
        lease: &ObjectKey,
        intent: Intent,
        options: WriteOptions,
        extra_writes: Vec<flyball_store::Write>,
    ) -> Result<Revision, ApiError> {
        let write =
            Write::new(&self.writer, &User::system(), Target::new(LEASES, lease.clone()), intent, options)?;
        Ok(write.with_extra_writes(extra_writes).run().await?.revision)
    }

    fn precise_time(&self) -> String {
        format!("{:.6}", self.writer.clock().now())
    }
}

fn during(term: &Term) -> WriteOptions {
    WriteOptions { term: Some(term.clone()), ..WriteOptions::own() }
}
