//! Puts the judges' questions to the cluster. Lists are decoded a page at a time, so their text is never held whole.
//!
//! Many questions about one resource share one list, so the reads do not grow with the objects that are judged.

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

use crate::evidence::{Answer, Census, Form, Question};

const MOST_AT_ONCE: usize = 16;
/// Of one resource in one namespace, in one round.
const MAX_SEPARATE_READS: usize = 8;
/// A log comes from its node, which may be the very thing that is broken.
const LOG_PATIENCE: Duration = Duration::from_secs(10);
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// All that `why` does with a cluster.
pub trait Source {
    async fn object(&self, target: Target) -> Result<String, ApiError>;
    async fn page(&self, request: ListRequest) -> Result<ListResponse, ApiError>;
    async fn tail(&self, tail: &LogTail) -> Result<String, ApiError>;
}

impl Source for Client {
    async fn object(&self, target: Target) -> Result<String, ApiError> {
        Ok(self.get(GetRequest { target: Some(target), ..Default::default() }).await?.json)
    }

    async fn page(&self, request: ListRequest) -> Result<ListResponse, ApiError> {
        self.list(request).await
    }

    async fn tail(&self, tail: &LogTail) -> Result<String, ApiError> {
        let answer = tokio::time::timeout(LOG_PATIENCE, self.log(tail)).await;
        answer.map_err(|_| ApiError::new(ErrorReason::Timeout, "its node does not answer"))?
    }
}

pub async fn answers(source: &impl Source, questions: HashSet<Question>) -> Vec<(Question, Answer)> {
    let mut groups = questions.into_iter().into_group_map_by(collection);
    let mut separate = groups.remove(&None).unwrap_or_default();
    let mut answers = Vec::new();
    for (collection, questions) in groups {
        let shared = match collection.filter(|_| questions.len() > MAX_SEPARATE_READS) {
            // A user may have the right to get what they may not list.
            Some(collection) => answer_together(source, collection, &questions).await.ok(),
            None => None,
        };
        match shared {
            Some(found) => answers.extend(questions.into_iter().zip(found.into_iter().map(Ok))),
            None => separate.extend(questions),
        }
    }
    let ask = |question: Question| async move {
        let answer = answer(source, &question).await;
        (question, answer)
    };
    answers.extend(stream::iter(separate).map(ask).buffer_unordered(MOST_AT_ONCE).collect::<Vec<_>>().await);
    answers
}

/// The list from which a question can be answered by names and labels alone.
fn collection(question: &Question) -> Option<Selection> {
    let (resource, version, namespace) = match question {
        Question::Get(it, _) if it.subresource.is_empty() => (&it.resource, &it.version, &it.namespace),
        Question::List(it, _) if it.field_selector.is_empty() => (&it.resource, &it.version, &it.namespace),
        _ => return None,
    };
    Some(
        Selection { resource: resource.clone(), version: version.clone(), ..Selection::default() }
            .namespace(namespace),
    )
}

/// What each of the questions finds.
async fn answer_together(
    source: &impl Source,
    collection: Selection,
    questions: &[Question],
) -> Result<Vec<Vec<Box<dyn Any + Send>>>, ApiError> {
    let mut by_name: HashMap<&str, Vec<(usize, Form)>> = HashMap::new();
    let mut by_labels: Vec<(Selector, (usize, Form))> = Vec::new();
    for (index, question) in questions.iter().enumerate() {
        match question {
            Question::Get(target, form) => by_name.entry(&target.name).or_default().push((index, *form)),
            Question::List(selection, form) => {
                by_labels
                    .push((selection.label_selector.parse().map_err(ApiError::internal)?, (index, *form)));
            }
            Question::Log(_) | Question::Census(_) => {}
        }
    }
    let mut found: Vec<Vec<_>> = questions.iter().map(|_| Vec::new()).collect();
    let share = |json: &str| {
        let meta = PartialObject::decode(json)?.metadata;
        let named = by_name.get(meta.name.as_str()).into_iter().flatten();
        let selected =
            by_labels.iter().filter(|(labels, _)| labels.matches(&meta.labels)).map(|(_, asker)| asker);
        named
            .chain(selected)
            .try_for_each(|(index, form)| (form.decode)(json).map(|it| found[*index].push(it)))
    };
    each(source, collection, share).await?;
    Ok(found)
}

async fn answer(source: &impl Source, question: &Question) -> Answer {
    let mut found: Vec<Box<dyn Any + Send>> = Vec::new();
    match question {
        Question::Get(target, form) => {
            found.push((form.decode)(&source.object(target.clone()).await?).map_err(ApiError::internal)?);
        }
        Question::List(selection, form) => {
            each(source, selection.clone(), |json| (form.decode)(json).map(|it| found.push(it))).await?;
        }
        Question::Log(tail) => found.push(Box::new(source.tail(tail).await?)),
        Question::Census(census) => found.push(Box::new(snapshot(source, census).await?)),
    }
    Ok(found)
}

async fn snapshot(source: &impl Source, census: &Census) -> Result<Snapshot, ApiError> {
    let (nodes, pods) = match &census.only_node {
        Some(node) => (
            FieldSelector::equal("metadata.name", node).to_string(),
            format!("{},{UNFINISHED}", FieldSelector::equal("spec.nodeName", node)),
        ),
        None => (String::new(), UNFINISHED.to_owned()),
    };
    let mut cluster = Snapshot::default();
    add::<Node>(source, &nodes, &mut cluster).await?;
    add::<Namespace>(source, "", &mut cluster).await?;
    if census.with_storage {
        add::<PersistentVolumeClaim>(source, "", &mut cluster).await?;
        add::<PersistentVolume>(source, "", &mut cluster).await?;
        add::<StorageClass>(source, "", &mut cluster).await?;
        add::<CsiNode>(source, &nodes, &mut cluster).await?;
    }
    add::<PodView>(source, &pods, &mut cluster).await?;
    Ok(cluster)
}

async fn add<K: Kind>(source: &impl Source, fields: &str, cluster: &mut Snapshot) -> Result<(), ApiError> {
    let selection = Selection::all(K::resource()).fields(fields);
    each(source, selection, |json| K::decode(json).map(|object| cluster.insert(object))).await
}

async fn each(
    source: &impl Source,
    selection: Selection,
    mut take: impl FnMut(&str) -> serde_json::Result<()>,
) -> Result<(), ApiError> {
    let mut request = ListRequest { selection: Some(selection), ..Default::default() };
    loop {
        let page = source.page(request.clone()).await?;
        page.objects.iter().try_for_each(|object| take(&object.json)).map_err(ApiError::internal)?;
        if page.continue_token.is_empty() {
            return Ok(());
        }
        request.continue_token = page.continue_token;
    }
}
