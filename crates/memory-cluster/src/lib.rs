//! A cluster in memory: the real API server and daemons, with no socket, file or thread between them.
//!
//! It injects no faults and checks nothing. Give it a store that holds a copy of a real cluster, and it
//! shows what that cluster's controllers would do.

mod daemon;

use std::sync::Arc;

use axum::Router;
use flyball_api::{ApiError, well_known::groups};
use flyball_apiserver::{Api, ClientCertificate, Config, Server, ServerConfig};
use flyball_client::{Client, Transport};
use flyball_control_loop::Clock;
use flyball_store::Store;
use http::{Request, Response};
use jiff::Timestamp;
use tokio::{runtime::Builder, task::JoinHandle};
use tonic::body::Body;
use tower::{ServiceExt, service_fn};

pub use self::daemon::{Daemon, controller_options};

/// Runs `work` on this thread, on a clock that jumps to the next timer whenever every task waits.
pub fn in_virtual_time<T>(work: impl Future<Output = T>) -> T {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime without I/O asks nothing of the system").block_on(work)
}

/// Who a client is, to the API server's access control.
#[derive(Clone, Debug)]
pub struct Identity {
    pub user: String,
    pub groups: Vec<String>,
}

impl Identity {
    pub fn new(user: impl Into<String>, groups: &[&str]) -> Self {
        Self { user: user.into(), groups: groups.iter().map(ToString::to_string).collect() }
    }

    /// A user who may do anything.
    pub fn administrator(user: &str) -> Self {
        Self::new(user, &[groups::MASTERS])
    }
}

/// An API server, to which clients and daemons connect. Dropping it shuts the server down.
pub struct Cluster {
    server: Server,
    router: Router,
    clock: Clock,
}

impl Cluster {
    /// `clock` replaces that of `config`.
    pub async fn start(store: Arc<dyn Store>, clock: Clock, config: Config) -> Result<Self, ApiError> {
        Self::start_with_own_clock(store, clock, Config { clock: Arc::new(move || clock.now()), ..config })
            .await
    }

    /// The API server uses the clock of `config`, and the daemons use `clock`.
    pub async fn start_with_own_clock(
        store: Arc<dyn Store>,
        clock: Clock,
        config: Config,
    ) -> Result<Self, ApiError> {
        let config = ServerConfig {
            api: config,
            root_pem: String::new(),
            token_key: flyball_apiserver::new_key().map_err(ApiError::internal)?,
            tokens: Default::default(),
            edge: Default::default(),
        };
        let server = Server::start(store, config).await?;
        Ok(Self { router: server.router(), server, clock })
    }

    pub fn api(&self) -> &Api {
        self.server.api()
    }

    pub fn client(&self, identity: Identity) -> Client {
        let router = self.router.clone();
        let transport = Transport::new(service_fn(move |request| {
            let response = serve(router.clone(), &identity, request);
            async { Ok(response.await) }
        }));
        Client::over(move || transport.clone())
    }

    /// Runs `daemon` until its task is aborted.
    pub fn spawn(&self, daemon: &Daemon) -> JoinHandle<()> {
        tokio::spawn(daemon.run(self.client(daemon.identity.clone()), self.clock))
    }

    /// Answers one request of either protocol.
    pub fn serve(
        &self,
        identity: &Identity,
        request: Request<Body>,
    ) -> impl Future<Output = Response<Body>> + use<> {
        serve(self.router.clone(), identity, request)
    }
}

fn serve(
    router: Router,
    Identity { user, groups }: &Identity,
    mut request: Request<Body>,
) -> impl Future<Output = Response<Body>> + use<> {
    request.extensions_mut().insert(ClientCertificate::new(
        user,
        groups.iter().map(String::as_str),
        Timestamp::MAX,
    ));
    async {
        let Ok(response) = router.oneshot(request).await;
        response.map(Body::new)
    }
}
