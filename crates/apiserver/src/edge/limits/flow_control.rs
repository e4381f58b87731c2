//! FlowSchemas, which take requests out of the usual queue and into the priority level that they name.
//!
//! Administrators, daemons and requests for Leases are never taken out, so no schema can lock them out.

use std::{collections::HashMap, sync::Arc};

use flyball_api::{ApiError, ErrorReason, Revision, SmolStr};
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use serde_json::Value;
use smol_str::format_smolstr;

use super::{
    flow::FlowKey,
    queue::{Level, Permit},
};
use crate::{
    Cache, Detail, Selection, User,
    json::{items, text},
    registry::{FLOW_SCHEMAS, PRIORITY_LEVELS},
    users,
};

/// What the usual queue counts as when shares are added up. It is the sum of Kubernetes' own levels, so that a
/// share means the same on both.
const USUAL_SHARES: u64 = 245;

pub struct FlowControl {
    cache: Cache,
    requests_in_flight: u64,
    table: Mutex<Arc<Table>>,
}

/// What a request asks for.
pub enum Asked<'a> {
    Resource { group: &'a str, resource: &'a str, subresource: &'a str, namespace: &'a str },
    Path(&'a str),
}

/// Where a FlowSchema has put a request.
pub struct Placement {
    schema: Arc<Schema>,
    flow: SmolStr,
}

#[derive(Default)]
struct Table {
    last_change: Revision,
    /// In the order in which they are tried, without those whose level is missing.
    schemas: Vec<Arc<Schema>>,
    levels: HashMap<SmolStr, PriorityLevel>,
}

struct Schema {
    name: SmolStr,
    uid: String,
    spec: Value,
    level: PriorityLevel,
}

#[derive(Clone)]
struct PriorityLevel {
    uid: String,
    /// Absent for the level that is exempt.
    queue: Option<(Size, Arc<Level>)>,
}

#[derive(Clone, Copy, PartialEq)]
struct Size {
    in_flight: usize,
    waiting: usize,
}

impl FlowControl {
    pub fn new(cache: &Cache, requests_in_flight: usize) -> Self {
        Self { cache: cache.clone(), requests_in_flight: requests_in_flight as u64, table: Mutex::default() }
    }

    pub fn place<'a>(
        &self,
        flow: &FlowKey,
        user: &User,
        verb: &str,
        asked: impl FnOnce() -> Asked<'a>,
    ) -> Option<Placement> {
        let is_exempt = flow.is_for_leases || users::is_daemon(&user.name) || user.is_in(users::MASTERS);
        if is_exempt || self.cache.is_empty(&FLOW_SCHEMAS) {
            return None;
        }
        let (table, asked) = (self.current(), asked());
        let matches = |rule: &Value| {
            items(&rule["subjects"]).iter().any(|it| names(it, user)) && covers(rule, verb, &asked)
        };
        let schema =
            table.schemas.iter().find(|schema| items(&schema.spec["rules"]).iter().any(matches))?.clone();
        let distinguisher = match (text(&schema.spec["distinguisherMethod"]["type"]), asked) {
            ("ByUser", _) => flow.user.as_str(),
            ("ByNamespace", Asked::Resource { namespace, .. }) => namespace,
            _ => "",
        };
        Some(Placement { flow: format_smolstr!("{}/{distinguisher}", schema.name), schema })
    }

    fn current(&self) -> Arc<Table> {
        let last_change = self.cache.last_change(&FLOW_SCHEMAS).max(self.cache.last_change(&PRIORITY_LEVELS));
        let mut table = self.table.lock();
        if table.last_change != last_change {
            let levels = self.levels(&table.levels);
            *table = Arc::new(Table { last_change, schemas: self.schemas(&levels), levels });
        }
        table.clone()
    }

    /// A level whose size has not changed keeps its queue.
    fn levels(&self, earlier: &HashMap<SmolStr, PriorityLevel>) -> HashMap<SmolStr, PriorityLevel> {
        let all = self.cache.select(&Selection::all(PRIORITY_LEVELS));
        let all: Vec<_> = all
            .iter()
            .map(|it| (it, it.to_value(Detail::WithoutManagedFields)["spec"]["limited"].take()))
            .collect();
        let number = |value: &Value| value.as_u64().unwrap_or_default();
        let all_shares =
            USUAL_SHARES + all.iter().map(|(_, it)| number(&it["nominalConcurrencyShares"])).sum::<u64>();
        let levels = all.iter().map(|(object, limited)| {
            let (name, queuing) = (&object.key().name, &limited["limitResponse"]["queuing"]);
            let size = Size {
                in_flight: self
                    .requests_in_flight
                    .saturating_mul(number(&limited["nominalConcurrencyShares"]))
                    .div_ceil(all_shares) as usize,
                waiting: (number(&queuing["queueLengthLimit"]) * number(&queuing["handSize"])) as usize,
            };
            let kept =
                earlier.get(name).and_then(|level| level.queue.clone()).filter(|(known, _)| *known == size);
            let queue = kept.unwrap_or_else(|| (size, Level::configured(size.in_flight, size.waiting)));
            (
                name.clone(),
                PriorityLevel { uid: object.uid().to_string(), queue: limited.is_object().then_some(queue) },
            )
        });
        levels.collect()
    }

    fn schemas(&self, levels: &HashMap<SmolStr, PriorityLevel>) -> Vec<Arc<Schema>> {
        let schemas = self.cache.select(&Selection::all(FLOW_SCHEMAS)).into_iter().filter_map(|object| {
            let spec = object.to_value(Detail::WithoutManagedFields)["spec"].take();
            let level = levels.get(text(&spec["priorityLevelConfiguration"]["name"]))?.clone();
            Some(Arc::new(Schema {
                name: object.key().name.clone(),
                uid: object.uid().to_string(),
                spec,
                level,
            }))
        });
        let mut schemas: Vec<_> = schemas.collect();
        schemas.sort_by_key(|schema| (schema.spec["matchingPrecedence"].as_u64(), schema.name.clone()));
        schemas
    }
}

impl Placement {
    /// Returns no permit in the level that is exempt.
    pub async fn enter(&self) -> Result<Option<Permit>, ApiError> {
        let Some((_, level)) = &self.schema.level.queue else { return Ok(None) };
        level.enter(&self.flow).await.map(Some).ok_or_else(|| {
            let message = format_args!(
                "too many requests in the priority level {}, in which the FlowSchema {:?} puts this one; try again later",
                self.schema.spec["priorityLevelConfiguration"]["name"], self.schema.name
            );
            ApiError::new(ErrorReason::TooManyRequests, message).retry_after(1)
        })
    }

    pub fn add_to(&self, headers: &mut HeaderMap) {
        let Schema { uid, level, .. } = &*self.schema;
        for (name, uid) in
            [("x-kubernetes-pf-flowschema-uid", uid), ("x-kubernetes-pf-prioritylevel-uid", &level.uid)]
        {
            HeaderValue::from_str(uid).into_iter().for_each(|uid| _ = headers.insert(name, uid));
        }
    }
}

fn names(subject: &Value, user: &User) -> bool {
    let is = |wanted: &Value, name: &str| wanted == "*" || wanted == name;
    match text(&subject["kind"]) {
        "User" => is(&subject["user"]["name"], &user.name),
        "Group" => user.groups.iter().any(|group| is(&subject["group"]["name"], group)),
        _ => users::service_account(&user.name).is_some_and(|account| {
            subject["serviceAccount"]["namespace"] == *account.namespace
                && is(&subject["serviceAccount"]["name"], &account.name)
        }),
    }
}

fn covers(rule: &Value, verb: &str, asked: &Asked) -> bool {
    let lists = |list: &Value, wanted: &str| items(list).iter().any(|item| item == "*" || item == wanted);
    match *asked {
        Asked::Resource { group, resource, subresource, namespace } => {
            items(&rule["resourceRules"]).iter().any(|rule| {
                let resource =
                    if subresource.is_empty() { resource } else { &format!("{resource}/{subresource}") };
                let is_in_scope = if namespace.is_empty() {
                    rule["clusterScope"] == true
                } else {
                    lists(&rule["namespaces"], namespace)
                };
                is_in_scope
                    && lists(&rule["verbs"], verb)
                    && lists(&rule["apiGroups"], group)
                    && lists(&rule["resources"], resource)
            })
        }
        // As in Kubernetes, a path also covers what is below it.
        Asked::Path(path) => items(&rule["nonResourceRules"]).iter().any(|rule| {
            let is_below = |pattern: &str| {
                path.strip_prefix(pattern.trim_end_matches(['*', '/']))
                    .is_some_and(|rest| rest.starts_with('/'))
            };
            lists(&rule["verbs"], verb)
                && items(&rule["nonResourceURLs"]).iter().map(text).any(|it| it == path || is_below(it))
        }),
    }
}
