//! The whole API server short of its socket: the API, access control and both protocols.

use std::sync::Arc;

use axum::Router;
use flyball_api::ApiError;
use flyball_store::Store;
use ipnet::IpNet;
use rcgen::KeyPair;
use tokio_util::sync::CancellationToken;

use crate::{
    Api, Config,
    access::{self, Access, TokenConfig},
    aggregator::Aggregator,
    cluster::{ClusterService, Signer},
    edge::{self, ClusterSlot, EdgeConfig},
    pki::FrontProxy,
    service_addresses,
};

pub struct ServerConfig {
    /// The server adds access control to this.
    pub api: Config,
    /// The certificate that the holders of token Secrets are told to trust.
    pub root_pem: String,
    /// Signs ServiceAccount tokens. [`new_key`](crate::new_key) makes one of the right kind.
    pub token_key: KeyPair,
    pub tokens: TokenConfig,
    pub edge: EdgeConfig,
}

pub struct Server {
    api: Api,
    router: Router,
    cluster: ClusterSlot,
    aggregator: Arc<Aggregator>,
    stopping: CancellationToken,
}

impl Server {
    /// Returns once requests can be served.
    pub async fn start(store: Arc<dyn Store>, config: ServerConfig) -> Result<Self, ApiError> {
        let ServerConfig { api: mut config, root_pem, token_key, tokens, edge } = config;
        let access = Arc::new(Access::new(&token_key, tokens));
        access.install(&mut config);
        let api = Api::start(store, config).await?;
        let remaining_roles = access::bootstrap(&api).await?;

        let stopping = CancellationToken::new();
        tokio::spawn(stopping.clone().run_until_cancelled_owned(remaining_roles));
        tokio::spawn(
            stopping.clone().run_until_cancelled_owned(access.clone().run_controllers(api.clone(), root_pem)),
        );
        let (cluster, aggregator) = (ClusterSlot::default(), Arc::default());
        let router = edge::router(&api, &access, &cluster, &aggregator, edge, &stopping);
        Ok(Self { api, router, cluster, aggregator, stopping })
    }

    /// Without this, APIServices are only stored. So a copy of a cluster calls none of that cluster's servers.
    pub(crate) fn serve_api_services(&self, front_proxy: FrontProxy, root_pem: String) {
        let (api, aggregator) = (self.api.clone(), self.aggregator.clone());
        let run = async move { aggregator.run(api.writer(), api.clock(), &front_proxy, &root_pem).await };
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(run));
    }

    /// Keeps ServiceCIDRs and IPAddresses up to date. `range` is that of the server's configuration.
    pub(crate) fn show_service_addresses(&self, range: IpNet) {
        let api = self.api.clone();
        let run = async move { service_addresses::run(api.writer(), range).await };
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(run));
    }

    /// Serves the calls that involve the cluster's keys too, and signs certificates with them.
    pub(crate) fn serve_cluster_calls(&self, service: ClusterService) {
        let signer = Signer { api: self.api.clone(), pki: service.pki.clone() };
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(signer.run()));
        self.cluster.get_or_init(|| service);
    }

    /// Answers both protocols. A request is from the [`ClientCertificate`](crate::ClientCertificate) among its
    /// extensions, or else from the bearer of its token.
    pub fn router(&self) -> Router {
        self.router.clone()
    }

    pub fn api(&self) -> &Api {
        &self.api
    }

    /// Ends every stream and all background work. Other requests are still answered.
    pub fn shut_down(&self) {
        self.stopping.cancel();
        self.api.shut_down();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shut_down();
    }
}
