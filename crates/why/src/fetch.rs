//! Runs queries against the cluster. Lists are decoded a page at a time, so their JSON is never held whole.
//!
//! Many queries about one resource share one list, so the number of reads does not grow with the number of objects.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    time::Duration,
};

use flyball_api::{
    ApiError, ErrorReason, FieldSelector, Kind, Selector,
    kinds::{
        CsiNode, Namespace, Node, PartialObject, PersistentVolume, PersistentVolumeClaim, PodView,
        StorageClass,
    },
    proto::{GetRequest, ListRequest, ListResponse, Selection, Target},
};
use flyball_client::{Client, LogTail};
use flyball_control_loop::Snapshot;
use futures::{StreamExt, stream};
use itertools::Itertools;

use crate::evidence::{Decoder, Query, QueryResult, SnapshotScope};

const MAX_CONCURRENT_READS: usize = 16;
/// With more queries than this about one resource in one namespace, a single list is cheaper.
const MAX_SEPARATE_READS: usize = 8;
/// A log comes from its node, which may be the very thing that is broken.
const LOG_TIMEOUT: Duration = Duration::from_secs(10);
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// The reads that a diagnosis needs. Tests implement it on objects in memory.
pub trait ApiReader {
    async fn object(&self, target: Target) -> Result<String, ApiError>;
    async fn page(&self, request: ListRequest) -> Result<ListResponse, ApiError>;
    async fn tail(&self, tail: &LogTail) -> Result<String, ApiError>;
}

impl ApiReader for Client {
    async fn object(&self, target: Target) -> Result<String, ApiError> {
        Ok(self.get(GetRequest { target: Some(target), ..Default::default() }).await?.json)
    }

    async fn page(&self, request: ListRequest) -> Result<ListResponse, ApiError> {
        self.list(request).await
    }

    async fn tail(&self, tail: &LogTail) -> Result<String, ApiError> {
        let result = tokio::time::timeout(LOG_TIMEOUT, self.log(tail)).await;
        result.map_err(|_| ApiError::new(ErrorReason::Timeout, "its node does not answer"))?
    }
}

pub async fn fetch_all(reader: &impl ApiReader, queries: HashSet<Query>) -> Vec<(Query, QueryResult)> {
    let mut groups = queries.into_iter().into_group_map_by(collection);
    let mut separate = groups.remove(&None).unwrap_or_default();
    let mut results = Vec::new();
    for (collection, queries) in groups {
        let shared = match collection.filter(|_| queries.len() > MAX_SEPARATE_READS) {
            // A user may have the right to get what they may not list.
            Some(collection) => fetch_together(reader, collection, &queries).await.ok(),
            None => None,
        };
        match shared {
            Some(found) => results.extend(queries.into_iter().zip(found.into_iter().map(Ok))),
            None => separate.extend(queries),
        }
    }
    let run = |query: Query| async move {
        let result = fetch(reader, &query).await;
        (query, result)
    };
    results.extend(
        stream::iter(separate).map(run).buffer_unordered(MAX_CONCURRENT_READS).collect::<Vec<_>>().await,
    );
    results
}

/// The list that holds a query's result, if the query selects only by name or labels.
fn collection(query: &Query) -> Option<Selection> {
    let (resource, version, namespace) = match query {
        Query::Get(it, _) if it.subresource.is_empty() => (&it.resource, &it.version, &it.namespace),
        Query::List(it, _) if it.field_selector.is_empty() => (&it.resource, &it.version, &it.namespace),
        _ => return None,
    };
    Some(
        Selection { resource: resource.clone(), version: version.clone(), ..Selection::default() }
            .namespace(namespace),
    )
}

/// Lists the collection once, and returns the objects that match each query.
async fn fetch_together(
    reader: &impl ApiReader,
    collection: Selection,
    queries: &[Query],
) -> Result<Vec<Vec<Box<dyn Any + Send>>>, ApiError> {
    let mut by_name: HashMap<&str, Vec<(usize, Decoder)>> = HashMap::new();
    let mut by_labels: Vec<(Selector, (usize, Decoder))> = Vec::new();
    for (index, query) in queries.iter().enumerate() {
        match query {
            Query::Get(target, decoder) => by_name.entry(&target.name).or_default().push((index, *decoder)),
            Query::List(selection, decoder) => {
                by_labels
                    .push((selection.label_selector.parse().map_err(ApiError::internal)?, (index, *decoder)));
            }
            Query::Log(_) | Query::Snapshot(_) => {}
        }
    }
    let mut found: Vec<Vec<_>> = queries.iter().map(|_| Vec::new()).collect();
    let distribute = |json: &str| {
        let meta = PartialObject::decode(json)?.metadata;
        let named = by_name.get(meta.name.as_str()).into_iter().flatten();
        let selected =
            by_labels.iter().filter(|(labels, _)| labels.matches(&meta.labels)).map(|(_, query)| query);
        named
            .chain(selected)
            .try_for_each(|(index, decoder)| (decoder.decode)(json).map(|it| found[*index].push(it)))
    };
    for_each_object(reader, collection, distribute).await?;
    Ok(found)
}

async fn fetch(reader: &impl ApiReader, query: &Query) -> QueryResult {
    let mut found: Vec<Box<dyn Any + Send>> = Vec::new();
    match query {
        Query::Get(target, decoder) => {
            found.push((decoder.decode)(&reader.object(target.clone()).await?).map_err(ApiError::internal)?);
        }
        Query::List(selection, decoder) => {
            for_each_object(reader, selection.clone(), |json| {
                (decoder.decode)(json).map(|it| found.push(it))
            })
            .await?;
        }
        Query::Log(tail) => found.push(Box::new(reader.tail(tail).await?)),
        Query::Snapshot(scope) => found.push(Box::new(snapshot(reader, scope).await?)),
    }
    Ok(found)
}

async fn snapshot(reader: &impl ApiReader, scope: &SnapshotScope) -> Result<Snapshot, ApiError> {
    let (nodes, pods) = match &scope.only_node {
        Some(node) => (
            FieldSelector::equal("metadata.name", node).to_string(),
            format!("{},{UNFINISHED}", FieldSelector::equal("spec.nodeName", node)),
        ),
        None => (String::new(), UNFINISHED.to_owned()),
    };
    let mut cluster = Snapshot::default();
    add::<Node>(reader, &nodes, &mut cluster).await?;
    add::<Namespace>(reader, "", &mut cluster).await?;
    if scope.with_storage {
        add::<PersistentVolumeClaim>(reader, "", &mut cluster).await?;
        add::<PersistentVolume>(reader, "", &mut cluster).await?;
        add::<StorageClass>(reader, "", &mut cluster).await?;
        add::<CsiNode>(reader, &nodes, &mut cluster).await?;
    }
    add::<PodView>(reader, &pods, &mut cluster).await?;
    Ok(cluster)
}

async fn add<K: Kind>(reader: &impl ApiReader, fields: &str, cluster: &mut Snapshot) -> Result<(), ApiError> {
    let selection = Selection::all(K::resource()).fields(fields);
    for_each_object(reader, selection, |json| K::decode(json).map(|object| cluster.insert(object))).await
}

async fn for_each_object(
    reader: &impl ApiReader,
    selection: Selection,
    mut take: impl FnMut(&str) -> serde_json::Result<()>,
) -> Result<(), ApiError> {
    let mut request = ListRequest { selection: Some(selection), ..Default::default() };
    loop {
        let page = reader.page(request.clone()).await?;
        page.objects.iter().try_for_each(|object| take(&object.json)).map_err(ApiError::internal)?;
        if page.continue_token.is_empty() {
            return Ok(());
        }
        request.continue_token = page.continue_token;
    }
}
