//! A gRPC client for Flyball's API server.
//!
//! A call that the server rejected without effect is retried a few times, and so is a read that got no answer.
//! A write that got no answer is never retried, because it may have committed: see
//! [`ApiError::is_outcome_unknown`].
//!
//! Given several API servers, a client uses one until it fails, and then the next.
//!
//! The calls return boxed futures. The body of an `async fn` is compiled again in every crate that awaits it,
//! and these bodies hold all of tonic's encoding and decoding.

mod backoff;
mod batch;
mod failover;
mod http_get;
mod kubeconfig;
pub mod renewal;
mod retry;
mod transport;

use std::sync::Arc;

use flyball_api::{
    ApiError, ErrorReason, Kind, ObjectKey,
    proto::{
        self, batched_write::Verb, elections_client::ElectionsClient, nodes_client::NodesClient,
        objects_client::ObjectsClient,
    },
};
use futures::{FutureExt, future::BoxFuture};
use tonic::{Response, Status, Streaming};
use tower::{ServiceBuilder, ServiceExt};

pub use self::{
    backoff::{Backoff, QUIET_FAILURES, is_worth_warning},
    http_get::{ApiPath, LogTail},
    kubeconfig::{Kubeconfig, KubeconfigError, Origin},
    transport::{Dial, Transport},
};
use self::{batch::Batcher, retry::Retry};

/// Cheap to clone. Clones share one connection to each server, which is made on first use and made again when lost.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
    servers: Arc<[Dial]>,
    /// Unset where each write is a call of its own.
    batcher: Option<Batcher>,
}

/// A call to the API server. Nothing is sent until it is polled.
type Call<'a, T> = BoxFuture<'a, Result<T, ApiError>>;

/// Defines the method for each call that has one request and one response.
macro_rules! calls {
    ($($call:ident($request:ident) -> $response:ident, $retry:ident;)*) => {$(
        pub fn $call(&self, request: proto::$request) -> Call<'_, proto::$response> {
            self.call(Retry::$retry(self.servers.len()), request, |mut objects, request| async move { objects.$call(request).await }).boxed()
        }
    )*};
}

impl Client {
    /// Credentials that are renewed in the kubeconfig's file are taken up as the client runs.
    pub fn new(config: &Kubeconfig) -> Result<Self, KubeconfigError> {
        let dials = config.servers().into_iter().map(|server| transport::over_tls(config, server));
        dials.collect::<Result<_, _>>().map(|dials| Self::among(dials).batching())
    }

    /// A client on any transport, such as a server in this process. `dial` opens one connection.
    pub fn over(dial: impl Fn() -> Transport + Send + Sync + 'static) -> Self {
        Self::among(vec![Arc::new(dial)])
    }

    /// A client that starts with the first of `servers`, and fails over to the others.
    pub fn among(servers: Vec<Dial>) -> Self {
        Self { transport: failover::among(&servers), servers: servers.into(), batcher: None }
    }

    /// Makes writes that start in the same tick share one `Batch` call. [`new`](Self::new) turns this on.
    pub fn batching(self) -> Self {
        Self { batcher: Some(Batcher::default()), ..self }
    }

    /// For each API server, a client that talks to no other, on a connection of its own.
    pub fn each_server(&self) -> Vec<Self> {
        self.servers.iter().map(|server| Self::among(vec![server.clone()])).collect()
    }

    /// The same client on a connection of its own, whose calls never queue behind this one's.
    pub fn separate(&self) -> Self {
        Self {
            batcher: self.batcher.as_ref().map(|_| Batcher::default()),
            ..Self::among(self.servers.to_vec())
        }
    }

    calls! {
        discover(DiscoverRequest) -> DiscoverResponse, read;
        get(GetRequest) -> Object, read;
        list(ListRequest) -> ListResponse, read;
        replace(ReplaceRequest) -> WriteResponse, write;
        delete_collection(DeleteCollectionRequest) -> WriteResponse, write;
        history(HistoryRequest) -> HistoryResponse, read;
        undo(UndoRequest) -> UndoResponse, write;
    }

    pub fn create(&self, request: proto::CreateRequest) -> Call<'_, proto::WriteResponse> {
        self.write(Verb::Create(request)).boxed()
    }

    pub fn patch(&self, request: proto::PatchRequest) -> Call<'_, proto::WriteResponse> {
        self.write(Verb::Patch(request)).boxed()
    }

    pub fn delete(&self, request: proto::DeleteRequest) -> Call<'_, proto::WriteResponse> {
        self.write(Verb::Delete(request)).boxed()
    }

    /// Opens a watch, with one attempt on each server. It does not reconnect: use an informer for that.
    pub fn watch(&self, request: proto::WatchRequest) -> Call<'_, Streaming<proto::WatchResponse>> {
        let open = |mut objects: ObjectsClient<_>, request| async move { objects.watch(request).await };
        self.call(Retry::stream(self.servers.len()), request, open).boxed()
    }

    /// The object, if it exists.
    pub async fn find<K: Kind>(&self, key: &ObjectKey) -> Result<Option<K>, ApiError> {
        let target = Some(proto::Target::new(K::resource(), key));
        match self.get(proto::GetRequest { target, ..Default::default() }).await {
            Ok(object) => decode(&object).map(Some),
            Err(error) if error.reason == ErrorReason::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Every page of a list.
    pub async fn list_all(&self, selection: proto::Selection) -> Result<Vec<proto::Object>, ApiError> {
        let mut request = proto::ListRequest { selection: Some(selection), ..Default::default() };
        let mut objects = Vec::new();
        loop {
            let page = self.list(request.clone()).await?;
            objects.extend(page.objects);
            if page.continue_token.is_empty() {
                return Ok(objects);
            }
            request.continue_token = page.continue_token;
        }
    }

    pub fn elections(&self) -> ElectionsClient<Transport> {
        ElectionsClient::new(self.transport.clone())
    }

    pub fn nodes(&self) -> NodesClient<Transport> {
        NodesClient::new(self.transport.clone())
    }

    fn objects(&self) -> ObjectsClient<Transport> {
        // The server bounds its own messages, and it is trusted.
        ObjectsClient::new(self.transport.clone()).max_decoding_message_size(usize::MAX)
    }

    async fn write(&self, verb: Verb) -> Result<proto::WriteResponse, ApiError> {
        let client = self.clone();
        let send = move |write: proto::BatchedWrite| {
            let (batcher, objects) = (client.batcher.clone(), client.objects());
            async move {
                match batcher {
                    Some(batcher) => batcher.send(objects, write).await,
                    None => Box::pin(batch::send_single(objects, write)).await,
                }
            }
        };
        let service = ServiceBuilder::new().retry(Retry::write(self.servers.len())).service_fn(send);
        service.oneshot(proto::BatchedWrite { verb: Some(verb) }).await
    }

    async fn call<Request: Clone, Reply, F: Future<Output = Result<Response<Reply>, Status>>>(
        &self,
        retry: Retry,
        request: Request,
        send: fn(ObjectsClient<Transport>, Request) -> F,
    ) -> Result<Reply, ApiError> {
        let objects = self.objects();
        ServiceBuilder::new()
            .retry(retry)
            .map_result(|reply: F::Output| reply.map(Response::into_inner).map_err(ApiError::from))
            .service_fn(move |request| send(objects.clone(), request))
            .oneshot(request)
            .await
    }
}

pub fn decode<K: Kind>(object: &proto::Object) -> Result<K, ApiError> {
    K::decode(&object.json).map_err(|error| {
        ApiError::internal(format_args!("cannot read {} {}: {error}", object.resource, object.key()))
    })
}
