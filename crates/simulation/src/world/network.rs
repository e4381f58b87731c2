//! The network between a process and the API servers. Every message takes a random time, and any write may meet
//! a fault. A request that has been sent arrives even if its sender dies.

use std::{fmt::Display, sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason};
use flyball_client::{Client, Transport};
use futures::{StreamExt, future, stream};
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body};
use tower::service_fn;

use super::{
    Fault, Safeguard, World,
    message::{Call, Write},
    process::Process,
    server::{Replica, signature},
};
use crate::{
    Author,
    cluster::{Daemon, Identity},
    situations::Situation,
    state::LEASES,
};

type Reply = Result<Response<Body>, Status>;

/// A client that works until the process next crashes.
pub fn connect(world: &Arc<World>, process: &Arc<Process>) -> Client {
    let connection =
        Connection { world: world.clone(), process: process.clone(), incarnation: process.incarnation() };
    let transport = Transport::new(service_fn(move |request| connection.clone().call(request)));
    let client = Client::over(move || transport.clone());
    if world.schedule.lock().is_batching { client.batching() } else { client }
}

/// The connection of one incarnation of a process, from its start to its crash.
#[derive(Clone)]
struct Connection {
    world: Arc<World>,
    process: Arc<Process>,
    incarnation: CancellationToken,
}

impl Connection {
    async fn call(self, request: Request<Body>) -> Reply {
        if self.incarnation.is_cancelled() {
            return Err(lost());
        }
        let (head, body) = request.into_parts();
        let method = head.uri.path().rsplit('/').next().unwrap_or_default().to_owned();
        let body = match method.as_str() {
            "Campaign" | "Answer" => {
                self.relay(body, false, [self.incarnation.clone(), self.incarnation.clone()])
            }
            _ => {
                let body = body.collect().await?.to_bytes();
                match Call::decode(&method, &body) {
                    Some(call) => return self.write(head, call).await,
                    None => Body::new(Full::new(body)),
                }
            }
        };
        self.network_delay().await;
        let server = self.choose_server()?;
        let (response, server_incarnation) =
            serve(&server, &self.process.identity, Request::from_parts(head, body)).await?;
        self.network_delay().await;
        let is_watch = method == "Watch";
        let own_end = if is_watch { self.process.watches() } else { self.incarnation.clone() };
        Ok(response.map(|body| self.relay(body, is_watch, [own_end, server_incarnation])))
    }

    /// Passes a stream on, until one of `ends` breaks it.
    fn relay(&self, body: Body, is_watch: bool, ends: [CancellationToken; 2]) -> Body {
        let connection = self.clone();
        let frames = BodyStream::new(body).then(move |frame| {
            let connection = connection.clone();
            async move {
                let lag = connection.process.watch_lag();
                if is_watch && !lag.is_zero() {
                    sleep(lag.mul_f64(connection.world.draw(fastrand::Rng::f64))).await;
                }
                connection.network_delay().await;
                frame
            }
        });
        let broken = future::select_all(ends.map(|end| Box::pin(end.cancelled_owned())));
        Body::new(StreamBody::new(frames.take_until(broken).chain(stream::iter([Err(lost())]))))
    }

    /// A fault that one write of a batch draws affects the whole batch.
    async fn write(self, head: Parts, call: Call) -> Reply {
        let (world, process) = (&self.world, &self.process);
        // A call is attributed to one term, so events of another term are dropped from it.
        let (keeps_events, term) = (world.schedule.lock().keeps_events, call.term());
        let call = call.without_events(|event| !keeps_events || event.term() != term);
        let call = call.ok_or_else(|| ApiError::new(ErrorReason::Forbidden, "this run keeps no events"))?;
        let matters = |write: &&Write| !write.is_event() && write.resource() != LEASES;
        let fault = call.writes().filter(matters).find_map(|_| world.fault());
        let is_daemon = process.name != "user";
        let note = |fault, time: Option<Duration>| {
            let time = time.map(|time| format!(", for {time:?}")).unwrap_or_default();
            world.journal.fault(fault, format_args!("{}, at {call}{time}", process.name));
        };
        let fault_duration = |fault, millis| {
            let time = world.fault_duration(millis);
            note(fault, Some(time));
            time
        };
        let mut faults = WriteFaults::default();
        match fault {
            Some(Fault::ServerCrash) => {
                faults.server_downtime = Some(fault_duration(Fault::ServerCrash, 10..3_000))
            }
            Some(fault @ Fault::CrashAfterWrite) if is_daemon => {
                faults.downtime = Some(fault_duration(fault, 10..5_000))
            }
            Some(fault @ Fault::CrashInFlight) if is_daemon => {
                faults.delay = world.fault_duration(0..500);
                process.crash(fault_duration(fault, 10..5_000));
            }
            Some(fault @ Fault::SlowRequest) if is_daemon => faults.delay = fault_duration(fault, 10..3_000),
            Some(fault @ Fault::FrozenLeader) if process.lease.is_some() => {
                process.freeze(fault_duration(fault, 1_000..Daemon::LEASE.as_secs() * 1_500));
            }
            Some(fault @ Fault::LostRequest) if is_daemon => {
                note(fault, None);
                self.network_delay().await;
                return Err(lost());
            }
            Some(fault @ Fault::LostReply) if is_daemon => {
                note(fault, None);
                faults.loses_reply = true;
            }
            Some(fault @ Fault::LateRequest) if is_daemon => {
                faults.delay = fault_duration(fault, 10..3_000);
                tokio::spawn(self.clone().deliver(head, call, faults));
                self.network_delay().await;
                return Err(lost());
            }
            Some(fault) => world.inject_elsewhere(fault),
            None => {}
        }
        tokio::spawn(self.clone().deliver(head, call, faults)).await.map_err(|_| lost())?
    }

    async fn deliver(self, head: Parts, call: Call, faults: WriteFaults) -> Reply {
        let (world, process) = (&self.world, &self.process);
        let term = call.term();
        let mut identity = process.identity.clone();
        identity.groups.push(signature(&Author {
            name: process.name.clone(),
            lease: process.lease.clone(),
            term,
        }));
        let request = Request::from_parts(head, Body::new(Full::new(call.encode_without(world.removed))));
        if !faults.delay.is_zero() {
            sleep(faults.delay).await;
        }
        self.network_delay().await;

        let server = self.choose_server()?;
        if let Some(downtime) = faults.server_downtime {
            let (server, soon) = (server.clone(), sleep(world.time(0..4)));
            tokio::spawn(async move {
                soon.await;
                server.crash(downtime);
            });
        }
        let (response, server_incarnation) = serve(&server, &identity, request).await?;
        if let Some(refusal) = Status::from_header_map(response.headers()) {
            self.note_refusal(&call, &refusal.into());
        }
        // A batch is answered piece by piece, so a crash of the server can leave some of its writes unanswered.
        let (head, body) = response.into_parts();
        let mut frames: Vec<_> =
            BodyStream::new(body).take_until(server_incarnation.cancelled()).collect().await;
        for data in frames.iter().flatten().filter_map(|frame| frame.data_ref()) {
            call.refusals(data).iter().for_each(|(write, refusal)| self.note_refusal(write, refusal));
        }
        let is_batch = matches!(call, Call::Batch(_));
        if is_batch {
            world.journal.count(Situation::Batch);
        }
        if let Some(downtime) = faults.downtime.filter(|_| !self.incarnation.is_cancelled()) {
            process.crash(downtime);
        }
        self.network_delay().await;
        if faults.loses_reply {
            frames.truncate(if is_batch {
                world.draw(|random| random.usize(..frames.len().max(1)))
            } else {
                0
            });
        }
        if frames.is_empty() && (faults.loses_reply || server_incarnation.is_cancelled()) {
            return Err(lost());
        }
        let hides_revisions = world.removed == Some(Safeguard::ReadYourWrites);
        let tamper = move |data| if hides_revisions { call.without_revisions(data) } else { data };
        let body = StreamBody::new(stream::iter(frames)).map_frame(move |frame| frame.map_data(&tamper));
        Ok(Response::from_parts(head, Body::new(body)))
    }

    fn note_refusal(&self, write: impl Display, refusal: &ApiError) {
        let journal = &self.world.journal;
        Situation::of_refusal(refusal).into_iter().for_each(|situation| journal.count(situation));
        journal.note(format_args!("{} cannot {write}: {refusal}", self.process.name));
    }

    async fn network_delay(&self) {
        self.process.reachable().await;
        sleep(self.world.time(1..4)).await;
    }

    /// Any of those that are up, as a load balancer would.
    fn choose_server(&self) -> Result<Arc<Replica>, Status> {
        let up: Vec<_> = self.world.servers.iter().filter(|server| server.running().is_some()).collect();
        self.world.draw(|random| random.choice(up)).cloned().ok_or_else(lost)
    }
}

/// The faults that one write will meet.
#[derive(Default)]
struct WriteFaults {
    delay: Duration,
    loses_reply: bool,
    /// Its sender crashes once it is made, and stays down this long.
    downtime: Option<Duration>,
    /// The server crashes while it handles the write or just after, and stays down this long.
    server_downtime: Option<Duration>,
}

/// Also returns the token that is cancelled when this incarnation of the server ends.
async fn serve(
    server: &Replica,
    identity: &Identity,
    request: Request<Body>,
) -> Result<(Response<Body>, CancellationToken), Status> {
    let running = server.running().ok_or_else(lost)?;
    let response = running.incarnation.run_until_cancelled(running.cluster.serve(identity, request)).await;
    Ok((response.filter(|_| !running.incarnation.is_cancelled()).ok_or_else(lost)?, running.incarnation))
}

fn lost() -> Status {
    Status::unavailable("the connection was lost")
}
