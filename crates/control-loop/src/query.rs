//! Reads of what no watch can deliver, such as metrics. A planner asks, and is planned again with
//! the answer, so it stays a pure function.

use std::{fmt, time::Duration};

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_client::{ApiPath, Client};
use tokio::time::timeout;

/// Well below the client's own limit, at which it would blame the API server and turn to another.
const PATH_TIMEOUT: Duration = Duration::from_secs(10);

/// A read for [`Context::ask`](crate::Context::ask), of what no watch can deliver.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Query {
    /// One object, or a subresource of it.
    Get(proto::Target),
    /// Some objects of one resource.
    List(proto::Selection),
    /// One document over HTTP, as an aggregated API offers it.
    Path(ApiPath),
}

/// The JSON of each object that was found.
pub type Answer = Result<Vec<String>, ApiError>;

impl Query {
    pub(crate) async fn send(self, client: &Client) -> Answer {
        let objects = match self {
            Self::Get(target) => {
                vec![client.get(proto::GetRequest { target: Some(target), ..Default::default() }).await?]
            }
            Self::List(selection) => client.list_all(selection).await?,
            Self::Path(path) => {
                let late =
                    |_| ApiError::new(ErrorReason::Timeout, format_args!("{path} gave no answer in time"));
                return Ok(vec![timeout(PATH_TIMEOUT, client.get_path(&path)).await.map_err(late)??]);
            }
        };
        Ok(objects.into_iter().map(|object| object.json).collect())
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Get(target) => write!(f, "get {} {}/{}", target.resource, target.name, target.subresource),
            Self::List(selection) => write!(f, "list {} {}", selection.resource, selection.label_selector),
            Self::Path(path) => write!(f, "get {path}"),
        }
    }
}
