//! Revoking certificates and tokens, by a rule that reads no clock and needs no list of what was issued.
//!
//! Each subject has a generation, which a revocation replaces with a random one. A credential carries its
//! [`Lineage`]: the generations, when it was issued, of its holder and of every credential that led to it. It is
//! good while none of those has been replaced. So a check is one lookup for each, and nothing depends on the
//! order of generations, which a restore could upset. Only an OIDC provider's token, which cannot carry a lineage,
//! is given one by its time of issue.

use std::{collections::BTreeMap, fmt, sync::Arc};

use flyball_api::{ApiError, ErrorReason};
use flyball_store::Transaction;
use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::{SmolStr, format_smolstr};

use crate::commit::{Committer, unchanged};
use crate::{Cache, cache::Hidden, layout, users};

/// Whose credentials a revocation ends.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Subject {
    /// The certificates of a person, a daemon or a node.
    User(SmolStr),
    /// One join token, by its id.
    Token(SmolStr),
    /// Every join token.
    Tokens,
}

impl Subject {
    pub fn node(name: &str) -> Self {
        Self::User(format_smolstr!("{}{name}", users::NODE_PREFIX))
    }

    pub fn administrator() -> Self {
        Self::User(users::ADMINISTRATOR.into())
    }

    /// As `flyball revoke` takes it.
    pub fn kind_and_name(&self) -> (&'static str, &str) {
        match self {
            Self::User(name) => {
                name.strip_prefix(users::NODE_PREFIX).map_or(("user", name), |it| ("node", it))
            }
            Self::Token(id) => ("token", id),
            Self::Tokens => ("token", "--all"),
        }
    }

    /// The part of a store's key that stands for it.
    pub fn path(&self) -> String {
        let (kind, name) = self.kind_and_name();
        [kind, "/", name].concat()
    }

    pub fn revocation_key(&self) -> String {
        layout::revocation(&self.path())
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = self.kind_and_name();
        write!(f, "{kind} {name}")
    }
}

/// The default is that of a subject that has never been revoked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Generation(u64);

type Link = (Subject, Generation);

/// What a credential's validity rests on. The default rests on nothing, and cannot be revoked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    holder: Option<Link>,
    issuers: Arc<[Link]>,
    /// For a ServiceAccount token: the user who asked for it, or for the first of the tokens that led to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    requester: Option<SmolStr>,
}

impl Lineage {
    /// For a credential that states none. It is from before any revocation, and unless it is a daemon's or a
    /// node's, it counts as issued by the administrator.
    pub(crate) fn assumed(holder: Subject) -> Self {
        let is_daemon = matches!(&holder, Subject::User(name) if users::is_daemon(name));
        let issuer = (!is_daemon).then(|| (Subject::administrator(), Generation::default()));
        Self {
            holder: Some((holder, Generation::default())),
            issuers: issuer.into_iter().collect(),
            requester: None,
        }
    }

    /// For a credential from outside the cluster, which is known to be later than its holder's last revocation.
    pub(crate) fn after(holder: Subject, last: Option<&Revocation>) -> Self {
        let generation = last.map(|revocation| revocation.generation).unwrap_or_default();
        Self { holder: Some((holder, generation)), ..Self::default() }
    }

    /// For a credential that also took the holder of `issuer` to obtain.
    pub(crate) fn and_issuer(self, issuer: &Self) -> Self {
        let issuers = self.issuers.iter().chain(&*issuer.as_issuers()).unique().cloned().collect();
        Self { issuers, ..self }
    }

    /// For a ServiceAccount token that the holder of this lineage asks for.
    pub(crate) fn for_token(&self, requester: Option<&SmolStr>) -> Self {
        Self {
            holder: None,
            issuers: self.as_issuers(),
            requester: self.requester.as_ref().or(requester).cloned(),
        }
    }

    pub(crate) fn token_requester(&self) -> Option<&SmolStr> {
        self.requester.as_ref()
    }

    /// The issuers of a credential that the holder of this lineage asks for.
    fn as_issuers(&self) -> Arc<[Link]> {
        self.holder.iter().chain(&*self.issuers).unique().cloned().collect()
    }

    pub(crate) fn check(&self, cache: &Cache) -> Result<(), ApiError> {
        if cache.revocations().get() == 0 {
            return Ok(());
        }
        let mut subjects = self.holder.iter().chain(&*self.issuers).map(|(subject, _)| subject);
        subjects.try_for_each(|subject| match Revocation::of(cache, subject)? {
            Some(revocation) if revocation.ends(self) => {
                let message =
                    format_args!("Unauthorized: the credentials were revoked, with those of {subject}");
                Err(ApiError::new(ErrorReason::Unauthorized, message))
            }
            _ => Ok(()),
        })
    }
}

/// The latest revocation of a subject. Its JSON is part of the data folder's format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    pub subject: Subject,
    generation: Generation,
    /// The earlier generations whose holders are refused, while what they issued is not.
    spared: Vec<Generation>,
    /// Higher than that of every revocation that the cluster knew before.
    pub sequence: u64,
    /// For a node, the fingerprints of the keys that it had.
    pub keys: Vec<String>,
    /// Only the tokens of an OIDC provider are judged by this, since they carry no lineage.
    pub time: Timestamp,
    /// For people to read.
    pub by: SmolStr,
}

impl Revocation {
    pub fn of(cache: &Cache, subject: &Subject) -> Result<Option<Self>, ApiError> {
        cache.hidden(&subject.revocation_key()).map(|stored| Self::decode(&stored.value)).transpose()
    }

    pub fn decode(value: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(value).map_err(|_| ApiError::internal("a stored revocation is damaged"))
    }

    pub fn ends(&self, lineage: &Lineage) -> bool {
        let is_replaced =
            |(subject, generation): &Link| *subject == self.subject && *generation != self.generation;
        lineage.holder.iter().any(is_replaced)
            || lineage.issuers.iter().any(|link| is_replaced(link) && !self.spared.contains(&link.1))
    }

    /// Its write, on the condition that it replaces `previous`.
    pub(crate) fn write(&self, previous: Option<&Hidden>) -> Transaction {
        let key = self.subject.revocation_key();
        let expected = unchanged(previous.map(|previous| previous.revision));
        let value = serde_json::to_vec(self).expect("a revocation is plain data");
        Transaction::new().require(key.as_str(), expected).put(key, value)
    }
}

/// All of a cluster's revocations, as they were at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Revocations(BTreeMap<Subject, Revocation>);

impl Revocations {
    pub fn stored(cache: &Cache) -> Result<Self, ApiError> {
        let stored = cache.hidden_under(layout::REVOCATIONS);
        stored.iter().map(|(_, stored)| Revocation::decode(&stored.value)).collect()
    }

    pub fn get(&self, subject: &Subject) -> Option<&Revocation> {
        self.0.get(subject)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Revocation> {
        self.0.values()
    }

    pub fn last_sequence(&self) -> u64 {
        self.iter().map(|revocation| revocation.sequence).max().unwrap_or_default()
    }

    pub fn ends(&self, lineage: &Lineage) -> bool {
        let links = lineage.holder.iter().chain(&*lineage.issuers);
        links.filter_map(|(subject, _)| self.get(subject)).any(|revocation| revocation.ends(lineage))
    }

    /// For new credentials, which the holder of `issuer` has asked for.
    pub fn lineage_for(&self, holder: Subject, issuer: &Lineage) -> Lineage {
        let generation = self.generation(&holder);
        Lineage { holder: Some((holder, generation)), issuers: issuer.as_issuers(), requester: None }
    }

    /// A revocation that ends the credentials that `subject` has now.
    pub fn next(&self, subject: Subject, by: &str, now: Timestamp, keeps_issued: bool) -> Revocation {
        let previous = self.get(&subject);
        let spared =
            previous.iter().flat_map(|previous| previous.spared.clone()).chain([self.generation(&subject)]);
        Revocation {
            // The second half of a random UUID is never zero.
            generation: Generation(uuid::Uuid::new_v4().as_u64_pair().1),
            spared: if keeps_issued { spared.collect() } else { Vec::new() },
            sequence: self.last_sequence() + 1,
            keys: previous.map(|previous| previous.keys.clone()).unwrap_or_default(),
            time: now,
            by: by.into(),
            subject,
        }
    }

    /// Commits those that are later than what the store holds, as after a restore.
    pub async fn reinstate(&self, committer: &Committer) -> Result<(), ApiError> {
        for revocation in self.iter() {
            loop {
                let stored = committer.cache().hidden(&revocation.subject.revocation_key());
                let known = stored.as_ref().map(|stored| Revocation::decode(&stored.value)).transpose()?;
                if known.is_some_and(|known| known.sequence >= revocation.sequence) {
                    break;
                }
                committer.commit(revocation.write(stored.as_ref())).await?;
            }
        }
        Ok(())
    }

    fn generation(&self, subject: &Subject) -> Generation {
        self.get(subject).map(|revocation| revocation.generation).unwrap_or_default()
    }
}

/// Keeps the latest of each subject.
impl FromIterator<Revocation> for Revocations {
    fn from_iter<I: IntoIterator<Item = Revocation>>(revocations: I) -> Self {
        let in_order = revocations.into_iter().sorted_by_key(|revocation| revocation.sequence);
        Self(in_order.map(|revocation| (revocation.subject.clone(), revocation)).collect())
    }
}
