//! Calls to whichever member of etcd works.
//!
//! One member is used until a call to it fails for want of an answer or a leader. Every call asks
//! the member to refuse it if it has no leader, which also ends a watch on the wrong side of a partition.

use std::{error::Error, iter, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::{
    Code, ConnectError, Request, Response, Status,
    metadata::MetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::EtcdConfig;
use super::wire::{self, alarm_response::alarm, kv_client::KvClient, maintenance_client::MaintenanceClient};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// etcd hangs up on a client that pings more often than every five seconds.
const PING_INTERVAL: Duration = Duration::from_secs(6);
const PING_TIMEOUT: Duration = Duration::from_secs(4);
pub const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// How long and how often a call is tried.
#[derive(Clone, Copy)]
pub struct RetryPolicy {
    /// Whether it does no harm for etcd to get the request twice.
    is_repeatable: bool,
    attempt_timeout: Duration,
    /// No attempt starts later than this. An election takes etcd one to two seconds.
    retry_deadline: Duration,
}

impl RetryPolicy {
    pub const READ: Self = Self::new(true, 3, 5);
    /// etcd itself gives up on a write after seven seconds.
    pub const WRITE: Self = Self::new(false, 10, 5);
    pub const START: Self = Self::new(true, 5, 20);
    pub const BULK: Self = Self::new(true, 60, 20);

    const fn new(is_repeatable: bool, attempt_timeout: u64, retry_deadline: u64) -> Self {
        let (attempt_timeout, retry_deadline) =
            (Duration::from_secs(attempt_timeout), Duration::from_secs(retry_deadline));
        Self { is_repeatable, attempt_timeout, retry_deadline }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Nothing was done, and the same call may work later.
    #[error("{0}")]
    Rejected(String),
    #[error("{0}")]
    Unanswered(String),
    #[error("{0}; raise its --max-request-bytes or --max-txn-ops")]
    OverLimit(String),
    /// etcd checks its quota a second time as it applies a write, and then says this though it wrote.
    #[error("etcd has reached its space quota; make room, defragment it and disarm its alarm")]
    Full,
    #[error("etcd has compacted the revision")]
    Compacted,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let causes = || iter::successors(status.source(), |&cause| cause.source());
        let said = causes().last().map_or_else(|| status.message().into(), ToString::to_string);
        let says = |phrase| status.message().contains(phrase);
        if causes().any(|cause| cause.is::<ConnectError>()) {
            Self::Rejected(format!("cannot connect: {said}"))
        } else if says("etcdserver: no leader") || says("etcdserver: too many requests") {
            Self::Rejected(said)
        } else if says("request is too large") || says("too many operations") || says("larger than max") {
            Self::OverLimit(format!("the write is too large for etcd ({said})"))
        } else if says("database space exceeded") {
            Self::Full
        } else if says("required revision has been compacted") {
            Self::Compacted
        } else if matches!(status.code(), Code::InvalidArgument | Code::PermissionDenied) {
            Self::Rejected(said)
        } else {
            Self::Unanswered(said)
        }
    }
}

pub struct Members {
    /// Never empty.
    channels: Vec<Channel>,
    /// How many times the next member has taken over.
    failovers: watch::Sender<usize>,
}

impl Members {
    pub fn new(config: &EtcdConfig) -> Result<Self, String> {
        let channel = |server: &String| connect(server, config).map_err(|why| format!("{server:?}: {why}"));
        let channels: Vec<_> = config.servers.iter().map(channel).collect::<Result<_, _>>()?;
        if channels.is_empty() {
            return Err("no member is named".into());
        }
        Ok(Self { channels, failovers: watch::Sender::new(0) })
    }

    pub async fn range(
        &self,
        policy: RetryPolicy,
        range: wire::RangeRequest,
    ) -> Result<wire::RangeResponse, Failure> {
        self.call(policy, range, |channel, request| async { kv(channel).range(request).await }).await
    }

    pub async fn txn(
        &self,
        policy: RetryPolicy,
        txn: wire::TxnRequest,
    ) -> Result<wire::TxnResponse, Failure> {
        self.call(policy, txn, |channel, request| async { kv(channel).txn(request).await }).await
    }

    pub async fn compact(&self, revision: i64) -> Result<(), Failure> {
        let send = |channel: Channel, request| async { kv(channel).compact(request).await };
        self.call(RetryPolicy::WRITE, wire::CompactionRequest { revision }, send).await.map(drop)
    }

    pub async fn status(&self) -> Result<wire::StatusResponse, Failure> {
        let send =
            |channel: Channel, request| async { MaintenanceClient::new(channel).status(request).await };
        self.call(RetryPolicy::START, wire::Ignored {}, send).await
    }

    pub async fn is_full(&self) -> Result<bool, Failure> {
        let send = |channel: Channel, request| async { MaintenanceClient::new(channel).alarm(request).await };
        let raised = self.call(RetryPolicy::READ, wire::Ignored {}, send).await?.alarms;
        Ok(raised.iter().any(|alarm| alarm.r#type() == alarm::Type::NoSpace))
    }

    pub fn current(&self) -> (usize, Channel) {
        let failovers = *self.failovers.borrow();
        (failovers, self.channels[failovers % self.channels.len()].clone())
    }

    /// Calls that fail together cause one failover.
    pub fn fail_over(&self, failovers: usize) {
        self.failovers.send_if_modified(|now| {
            let is_current = *now == failovers;
            *now += usize::from(is_current);
            is_current
        });
    }

    pub async fn failed_over(&self, failovers: usize) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.failovers.subscribe().wait_for(|&now| now != failovers).await;
    }

    async fn call<Message: Clone, Reply, F: Future<Output = Result<Response<Reply>, Status>>>(
        &self,
        policy: RetryPolicy,
        message: Message,
        send: impl Fn(Channel, Request<Message>) -> F,
    ) -> Result<Reply, Failure> {
        let began = Instant::now();
        loop {
            let (failovers, channel) = self.current();
            let failure =
                match timeout(policy.attempt_timeout, send(channel, require_leader(message.clone()))).await {
                    Ok(Ok(response)) => return Ok(response.into_inner()),
                    Ok(Err(status)) => status.into(),
                    Err(_) => Failure::Unanswered(format!("no answer in {:?}", policy.attempt_timeout)),
                };
            let may_repeat = match failure {
                Failure::Rejected(_) => true,
                Failure::Unanswered(_) => policy.is_repeatable,
                Failure::OverLimit(_) | Failure::Full | Failure::Compacted => return Err(failure),
            };
            self.fail_over(failovers);
            if !may_repeat || began.elapsed() >= policy.retry_deadline {
                return Err(failure);
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}

/// A request that only a member with a leader will take.
pub fn require_leader<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

fn kv(channel: Channel) -> KvClient<Channel> {
    KvClient::new(channel).max_decoding_message_size(usize::MAX)
}

fn connect(server: &str, config: &EtcdConfig) -> Result<Channel, String> {
    let mut endpoint = Endpoint::from_shared(server.to_owned()).map_err(|_| "it is not a URL")?;
    match (endpoint.uri().scheme_str(), &config.authority) {
        (Some("https"), Some(authority)) => {
            let authority = Certificate::from_pem(authority);
            let mut tls = ClientTlsConfig::new().ca_certificate(authority).timeout(CONNECT_TIMEOUT);
            if let Some((certificate, key)) = &config.identity {
                tls = tls.identity(Identity::from_pem(certificate, key));
            }
            endpoint = endpoint.tls_config(tls).map_err(|_| "the certificates or the key are unusable")?;
        }
        (Some("http"), None) => {}
        (_, Some(_)) => return Err("expected https://HOST:PORT".into()),
        (_, None) => return Err("expected http://HOST:PORT, since no certificate authority is given".into()),
    }
    Ok(endpoint
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_lazy())
}
