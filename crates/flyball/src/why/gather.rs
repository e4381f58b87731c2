//! Puts the judges' questions to the cluster. Lists are decoded a page at a time, so their text is never held whole.

use std::{any::Any, collections::HashSet, time::Duration};

use flyball_api::{
    ApiError, ErrorReason, FieldSelector, Kind,
    kinds::{CsiNode, Namespace, Node, PersistentVolume, PersistentVolumeClaim, PodView, StorageClass},
    proto::{GetRequest, ListRequest, ListResponse, Selection, Target},
};
use flyball_client::{Client, LogTail};
use flyball_control_loop::Snapshot;
use futures::{StreamExt, stream};

use super::evidence::{Answer, Census, Question};

const MOST_AT_ONCE: usize = 16;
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
    let ask = |question: Question| async move {
        let answer = answer(source, &question).await;
        (question, answer)
    };
    stream::iter(questions).map(ask).buffer_unordered(MOST_AT_ONCE).collect().await
}

async fn answer(source: &impl Source, question: &Question) -> Answer {
    let mut found: Vec<Box<dyn Any>> = Vec::new();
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
